/* Calls into NVIDIA's libraries. What can fail returns NULL, or a message that lasts until the next one. */
#pragma once
#include <stdio.h>

#include "custom_op.h"
#include "nvidia.h"

#define DECLARE(result, name, ...) static result (*name)(__VA_ARGS__);
NVIDIA_FUNCTIONS(DECLARE)

static const char *failed_with(const char *function, const char *error) {
    static __thread char message[256];
    snprintf(message, sizeof message, "%s failed with %s", function, error ? error : "an unknown error");
    return message;
}

static const char *from_driver(const char *function, int error) {
    const char *name = NULL;
    if (error) cuGetErrorName(error, &name);
    return error ? failed_with(function, name) : NULL;
}

static const char *from_cudnn(const char *function, int status) {
    return status ? failed_with(function, cudnnGetErrorString(status)) : NULL;
}

#define DRIVER(function, ...) from_driver(#function, function(__VA_ARGS__))
#define CUDNN(function, ...) from_cudnn(#function, function(__VA_ARGS__))
