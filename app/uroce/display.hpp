// Numbers and tables for people to read.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/text.hpp"

namespace uroce::cli {

using Row = std::vector<std::string>;

// With an SI prefix and three digits, such as "9.41 Gb/s" or "283 k".
std::string scaled(double value, std::string_view unit = "");
// In aligned columns, under the first row. Empty if there is no other.
std::string table(const std::vector<Row>& rows, size_t indent = 0);

}  // namespace uroce::cli
