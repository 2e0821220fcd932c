// What can be told about a program before it runs.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace uroce::cli {

// The file that exec would run by this name.
std::optional<std::filesystem::path> find_program(const std::string& name);

struct Obstacle {
    std::string what;
    std::string fix;
};

// Why the dynamic loader would not put uroce's libraries into this program, or its interpreter.
std::optional<Obstacle> find_obstacle(const std::filesystem::path& program);

// The libibverbs that this program, or those that it starts, would use without uroce. Empty if
// nothing points to one.
std::filesystem::path find_stock_library(const std::filesystem::path& program);

}  // namespace uroce::cli
