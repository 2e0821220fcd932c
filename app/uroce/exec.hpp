#pragma once

#include <unistd.h>

#include <string>
#include <vector>

namespace uroce::cli {

// Returns only on failure, with errno set.
inline void exec(const std::vector<std::string>& command) {
    std::vector<char*> arguments;
    arguments.reserve(command.size() + 1);
    for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
    arguments.push_back(nullptr);
    ::execvp(arguments[0], arguments.data());
}

}  // namespace uroce::cli
