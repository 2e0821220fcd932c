#include "doctor.hpp"

#include <sstream>

#include "abi/socket.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "commands.hpp"
#include "config/values.hpp"
#include "environment.hpp"
#include "exec.hpp"
#include "installation.hpp"
#include "program.hpp"

namespace uroce::cli {
namespace {

namespace fs = std::filesystem;

// Turns a check that throws into a finding.
template <class Check>
void attempt(Findings& findings, const char* topic, Check describe) {
    try {
        findings.good(topic, describe());
    } catch (const std::exception& error) {
        findings.fail(topic, error.what());
    }
}

config::Config check_configuration(const DaemonOptions& options, Findings& findings) {
    config::Config config;
    attempt(findings, "configuration", [&] {
        if (!options.config.empty()) config = config::load(options.config);
        if (!options.interface.empty())
            config.devices[0].interface = config::parse_interface_name(options.interface);
        return options.config.empty() ? "the default" : options.config;
    });
    return config;
}

// Goes the way that `uroce run` goes, and so meets whatever the other checks don't foresee.
void check_daemon(const Target& target, const DaemonOptions& options, Findings& findings) {
    const std::string socket = target.socket_path();
    const bool is_named = socket != abi::default_socket_path() && !options.want_own_daemon();
    std::vector<std::string> command{"/proc/self/exe", "run"};
    set_variable(abi::kSocketVariable, is_named ? socket : "");
    if (!options.config.empty()) command.push_back("--config=" + options.config);
    if (!options.interface.empty()) command.push_back("--interface=" + options.interface);
    command.insert(command.end(), {"--", "true"});

    const Outcome outcome = outcome_of(command);
    if (outcome.succeeded)
        return findings.good("daemon", is_named ? "answers at " + socket : "starts");
    std::istringstream lines(outcome.output.empty() ? "does not start" : outcome.output);
    for (std::string line; std::getline(lines, line);) findings.fail("daemon", line);
}

void check_stock_library(Findings& findings) {
    const fs::path alias = library_folder() / kStockAlias;
    if (fs::exists(alias)) return findings.good("libibverbs", fs::canonical(alias).string());
    findings.fail("libibverbs", fmt::format("{} leads nowhere", alias.string()),
                  "install libibverbs; on Debian, `sudo apt install libibverbs1`");
}

// The loader's first complaint about verbs, with uroce's libraries in place.
std::string unresolved_verb(const fs::path& program) {
    add_shims(library_folder(), find_stock_library(program));
    std::istringstream lines(outcome_of({"ldd", "-r", program}).output);
    remove_shims();
    const auto has = [](const std::string& line, const char* text) {
        return line.find(text) != line.npos;
    };
    for (std::string line; std::getline(lines, line);)
        if ((has(line, "undefined symbol") || has(line, "not found")) &&
            (has(line, "ibv_") || has(line, "IBVERBS_")))
            return line.substr(0, line.find('\t'));
    return {};
}

void check_program(const std::string& name, Findings& findings) {
    const std::optional<fs::path> program = find_program(name);
    if (!program)
        return findings.fail("program", quote(name) + " is not an executable file on PATH",
                             "install it, or give its path");
    if (const auto obstacle = find_obstacle(*program))
        return findings.fail("program", obstacle->what, obstacle->fix);
    if (const std::string complaint = unresolved_verb(*program); !complaint.empty())
        return findings.fail(
            "program", fmt::format("{} needs another libibverbs: {}", quote(name), complaint),
            "put the folder of the libibverbs that it was built with on LD_LIBRARY_PATH");
    findings.good("program", quote(program->string()) + " can load uroce's libraries");
}

}  // namespace

bool doctor(const Target& target, const DaemonOptions& options, const std::string& program) {
    Findings findings;
    remove_shims();
    attempt(findings, "installation", [] {
        daemon_program();
        return fmt::format("uroce " UROCE_VERSION " in {}", library_folder().string());
    });
    if (findings.failed()) return false;
    check_stock_library(findings);
    check_machine(check_configuration(options, findings), findings);
    if (!findings.failed()) check_daemon(target, options, findings);
    // Programs in one environment tend to share a libibverbs, so this one stands for them.
    constexpr const char* kTypicalProgram = "ibv_devinfo";
    if (!program.empty() || find_program(kTypicalProgram))
        check_program(program.empty() ? kTypicalProgram : program, findings);
    return !findings.failed();
}

}  // namespace uroce::cli
