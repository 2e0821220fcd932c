// Handling what people type.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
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

// With nothing left that could drive a terminal.
inline std::string printable(std::string text) {
    std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
    return text;
}

// In quotes, and escaped so that it cannot drive a terminal.
inline std::string quote(std::string_view text) { return fmt::format("{:?}", text); }

}  // namespace uroce
