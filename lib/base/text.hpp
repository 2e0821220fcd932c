// Handling what people type.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <string>
#include <string_view>

namespace uroce {

inline std::string lower_case(std::string_view text) {
    std::string lower(text);
    std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
    return lower;
}

inline std::string_view trim(std::string_view text) {
    constexpr std::string_view kSpace = " \t\r\n";
    text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
    return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

// A fixed field of a command, which need not be terminated.
template <size_t Size>
std::string_view text_of(const char (&field)[Size]) {
    return {field, std::find(field, field + Size, '\0')};
}

// Fills a field that starts as zeroes, and leaves it terminated.
template <size_t Size>
void set_text(char (&field)[Size], std::string_view text) {
    text.copy(field, Size - 1);
}

// In quotes, and escaped so that it can neither drive a terminal nor flood it.
inline std::string quote(std::string_view text) {
    constexpr size_t kLongest = 512;
    return fmt::format("{:?}{}", text.substr(0, kLongest), text.size() > kLongest ? "..." : "");
}

// One line of UTF-8, with control characters and stray bytes escaped. What is already escaped or
// quoted stays as it is.
inline std::string printable(std::string_view text) {
    const std::string quoted = fmt::format("{:?}", text);
    std::string result;
    for (size_t i = 1; i + 1 < quoted.size(); ++i) {
        if (quoted[i] == '\\' && (quoted[i + 1] == '\\' || quoted[i + 1] == '"')) ++i;
        result += quoted[i];
    }
    return result;
}

// Prints "PROGRAM: TEXT" on standard error. Unlike fmt::print, it does not throw if that is full.
inline void complain(const char* program, std::string_view text) {
    std::fprintf(stderr, "%s: %s\n", program, printable(text).c_str());
}

}  // namespace uroce
