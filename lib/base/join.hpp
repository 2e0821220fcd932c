#pragma once

#include <string>
#include <string_view>

namespace uroce {

// fmt::join draws a false overflow warning from GCC 12.
template <class Words>
std::string join(const Words& words, std::string_view separator) {
    std::string text;
    for (const auto& word : words) text.append(text.empty() ? "" : separator).append(word);
    return text;
}

}  // namespace uroce
