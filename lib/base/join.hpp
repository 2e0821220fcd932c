#pragma once

#include <fmt/ranges.h>

#include <string>
#include <string_view>

namespace uroce {

template <class Words>
std::string join(const Words& words, std::string_view separator) {
    return fmt::format("{}", fmt::join(words, separator));
}

}  // namespace uroce
