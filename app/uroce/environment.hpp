// The variables that put uroce's libraries into a program, in this process's environment.
#pragma once

#include <filesystem>
#include <string>

namespace uroce::cli {

std::string variable(const char* name);                         // empty if unset
void set_variable(const char* name, const std::string& value);  // unsets if empty

// Undoes what an enclosing `uroce run` did, whichever installation it came from.
void remove_shims();
// `stock_library` is the program's own libibverbs, or empty.
void add_shims(const std::filesystem::path& folder, const std::filesystem::path& stock_library);

}  // namespace uroce::cli
