#include "exec.hpp"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.hpp"
#include "base/fd.hpp"
#include "base/text.hpp"
#include "config/config.hpp"

namespace uroce::cli {

void exec(const std::vector<std::string>& command) {
    std::vector<char*> arguments;
    arguments.reserve(command.size() + 1);
    for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
    arguments.push_back(nullptr);
    ::execvp(arguments[0], arguments.data());
}

Outcome outcome_of(const std::vector<std::string>& command) {
    const Fd log(check(::memfd_create("uroce-output", MFD_CLOEXEC), "make a file in memory"));
    const pid_t child = check(::fork(), "start a process");
    if (child == 0) {
        for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(log.get(), stream);
        exec(command);
        ::_exit(EXIT_FAILURE);
    }
    // If our caller ignores SIGCHLD, this still waits, but learns no status.
    int status = -1;
    ::waitpid(child, &status, 0);
    const std::string output = config::read_file(fmt::format("/proc/self/fd/{}", log.get()));
    return {status == 0, std::string(trim(output))};
}

}  // namespace uroce::cli
