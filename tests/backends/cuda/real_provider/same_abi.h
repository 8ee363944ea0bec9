// Whether a type of ours is passed like the real one. Ours may say `void` for a struct, and `int` for an enum.
#include <type_traits>

template <class Ours, class Real> struct Same {
    static constexpr bool value = [] {
        if constexpr (std::is_void_v<Ours>) return std::is_void_v<Real> || std::is_class_v<Real>;
        else if constexpr (std::is_enum_v<Real>) return std::is_integral_v<Ours> && sizeof(Ours) == sizeof(Real);
        else return std::is_same_v<Ours, Real>;
    }();
};

template <class Ours, class Real> constexpr bool same = Same<std::remove_cv_t<Ours>, std::remove_cv_t<Real>>::value;

template <class Ours, class Real> struct Same<Ours *, Real *> : std::bool_constant<same<Ours, Real>> {};

template <class Ours, class... A, class Real, class... B, bool never_throws>
struct Same<Ours(A...), Real(B...) noexcept(never_throws)> {
    static constexpr bool value = [] {
        if constexpr (sizeof...(A) != sizeof...(B)) return false;
        else return same<Ours, Real> && (same<A, B> && ...);
    }();
};
