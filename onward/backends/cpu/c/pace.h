/* Gives each thread of a team a share of the work that suits its recent pace.

   Cores differ: some are smaller, and a virtual one slows down while its sibling is busy. Only work whose
   results do not depend on who does it may be shared out like this. */
#pragma once
#include <omp.h>

enum { MOST_PACED = 256 }; /* the threads of a larger team get equal shares */

typedef struct {
    _Alignas(64) double work, seconds;
} Lap;

typedef struct {
    int team;
    double before[MOST_PACED + 1]; /* the shares of all earlier threads */
    Lap laps[MOST_PACED];
} Pace;

static double share_before(const Pace *pace, int thread, int team) {
    return team == pace->team ? pace->before[thread] : (double)thread / team;
}

static void record_lap(Pace *pace, int thread, double work, double start) {
    if (thread < MOST_PACED) pace->laps[thread] = (Lap){work, omp_get_wtime() - start};
}

/* After each thread has recorded a lap. Short laps count for little, and no lap counts for more than half. */
static void adjust_shares(Pace *pace, int team) {
    if (team < 2 || team > MOST_PACED) return;
    double rates[team], mean = 0, shortest = 1e-3, total = 0;
    for (int i = 0; i < team; i++) {
        const Lap lap = pace->laps[i];
        if (lap.seconds < 2e-5) return;
        mean += (rates[i] = lap.work / lap.seconds) / team;
        if (lap.seconds < shortest) shortest = lap.seconds;
    }
    if (!(mean > 0)) return;
    /* A thread that was interrupted is not that slow. */
    for (int i = 0; i < team; i++) total += rates[i] = rates[i] < mean / 2 ? mean / 2 : rates[i];
    const double weight = shortest / (shortest + 1e-3);
    double found = 0;
    for (int i = 0; i < team; found += rates[i++] / total)
        pace->before[i] = (1 - weight) * share_before(pace, i, team) + weight * found;
    pace->before[team] = 1, pace->team = team;
}
