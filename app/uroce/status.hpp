#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "commands.hpp"

namespace uroce::cli {

using Json = nlohmann::ordered_json;
using Row = std::vector<std::string>;

Json fetch_status(const Target& target);
// As text that cannot drive a terminal.
std::string cell(const Json& value);
// In aligned columns.
void print_rows(const std::vector<Row>& rows, size_t indent);

}  // namespace uroce::cli
