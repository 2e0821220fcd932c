#pragma once

#include <string>
#include <vector>

namespace uroce::cli {

// Returns only on failure, with errno set.
void exec(const std::vector<std::string>& command);

struct Outcome {
    bool succeeded;
    std::string output;  // of both streams
};

Outcome outcome_of(const std::vector<std::string>& command);

}  // namespace uroce::cli
