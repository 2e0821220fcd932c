#pragma once

#include <string>
#include <string_view>

namespace uroce::config {

// Fails on TOML that nests far deeper than any configuration. toml++ follows a dotted key of any
// length by recursion, and so overflows the stack.
void check_nesting(std::string_view text, const std::string& file_name);

}  // namespace uroce::config
