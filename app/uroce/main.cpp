#include <fmt/core.h>

#include <algorithm>
#include <string_view>

#include "abi/exit_status.hpp"
#include "base/error.hpp"
#include "base/output.hpp"
#include "commands.hpp"
#include "config/command_line.hpp"
#include "installation.hpp"
#include "peer.hpp"

namespace uroce::cli {
namespace {

constexpr const char* kExitStatuses = R"(
Exit status:
  0    Success
  1    Failure, such as no daemon or a refused change
  2    A wrong command line)";

constexpr const char* kRunExitStatuses = R"(
Exit status:
  any  The program's own, or its fatal signal
  2    A wrong command line
  3    The program succeeded, but --strict found a problem
  125  No daemon could be started or reached, or the capture could not be written
  126  The program could not be executed
  127  The program was not found)";

constexpr const char* kEnvironment = R"(

Environment:
  UROCE_SOCKET  The default for --socket. `uroce run` sets it for the program
  UROCE_DEVICE  The default for --device. `uroce run` sets it for the program)";

// CLI11 knows nothing of what follows "--".
class RunFormatter : public CLI::Formatter {
    std::string make_usage(const CLI::App* /*command*/, std::string name) const override {
        return fmt::format("Usage: {} [OPTIONS] -- PROGRAM [ARG]...\n", name);
    }
};

class CommandLine {
public:
    CommandLine() {
        app_.require_subcommand(0, 1)->ignore_case();
        escape_usage_errors(app_);
        app_.set_version_flag("--version", "uroce " UROCE_VERSION);
        define_run();
        define_status();
        define_top();
        define_capture();
        define_address();
        define_link();
        define_fault();
        define_peer();
        define_doctor();
        set_example(&app_, "run -- ibv_devinfo", std::string(kExitStatuses) + kEnvironment);
    }

    int execute(int argc, char** argv) {
        // What follows "--" is the program's, and stays exactly as it is.
        char** const end = argv + argc;
        char** const dashes = std::find(argv, end, std::string_view("--"));
        tail_.assign(dashes, end);
        try {
            parse_and_act(static_cast<int>(dashes - argv), argv);
            flush_output();
            return status_;
        } catch (const std::exception& error) {
            complain("uroce", error.what());
            return app_.got_subcommand("run") ? kRunFailed : EXIT_FAILURE;
        }
    }

private:
    void parse_and_act(int argc, char** argv) try {
        app_.parse(argc, argv);
        if (app_.get_subcommands().empty()) throw CLI::RequiredError::Subcommand(1);
    } catch (const CLI::ParseError& error) {
        if (app_.exit(error)) status_ = abi::kUsageError;
    }

    static void set_example(CLI::App* command, const char* example,
                            const std::string& more = kExitStatuses) {
        command->footer(fmt::format("Example:\n  uroce {}\n{}", example, more));
    }

    static CLI::Validator positive() { return CLI::Range(int64_t{1}, INT64_MAX).description(""); }

    static CLI::App* add_group(CLI::App* parent, const char* name, const char* help,
                               const char* example) {
        CLI::App* group = parent->add_subcommand(name, help)->require_subcommand(1);
        set_example(group, example);
        return group;
    }

    CLI::App* add_command(CLI::App* parent, const char* name, const char* help,
                          const char* example) {
        CLI::App* command = parent->add_subcommand(name, help);
        set_example(command, example);
        add_value(command, "--socket", "PATH", target_.socket,
                  "The daemon to use (default: $UROCE_SOCKET, else this user's default)");
        return command;
    }

    CLI::App* add_device_command(CLI::App* parent, const char* name, const char* help,
                                 const char* example) {
        CLI::App* command = add_command(parent, name, help, example);
        add_value(command, "--device", "NAME", target_.device, "The device (default: the first)");
        return command;
    }

    void add_daemon_options(CLI::App* command) {
        DaemonOptions& daemon = run_.daemon;
        add_value(command, "--config", "FILE", daemon.config,
                  "Start a private daemon with the devices of this TOML file");
        add_value(command, "--interface", "IFACE", daemon.interface,
                  "Start a private daemon, with its device on this kernel interface");
        add_value(command, "--pcap", "FILE", daemon.pcap,
                  "Start a private daemon that records its frames as pcapng");
        add_value(command, "--fault", "RULE", daemon.faults,
                  "Start a private daemon with this fault rule, such as drop,rate=0.01")
            ->allow_extra_args(false);
        add_value(command, "--seed", "N", daemon.seed, "The seed of the fault rules (default: 0)");
    }

    void define_run() {
        const char* example = "run --explain -- ib_write_bw 127.0.0.1";
        CLI::App* command =
            add_command(&app_, "run", "Run a program that sees uroce's devices", example);
        set_example(command, example, kRunExitStatuses);
        command->formatter(std::make_shared<RunFormatter>());
        add_value(command, "--device", "NAME", target_.device,
                  "Show the program this device alone");
        add_daemon_options(command);
        command->add_flag("--explain", run_.explain, "Print why each failure happens");
        command->add_flag("--strict", run_.strict,
                          "Exit with 3 if the program misused a verb or left objects behind");
        command->prefix_command()->callback(
            [this, command] { status_ = run(target_, run_, program(command->remaining())); });
    }

    // "--" may be left out when the program's name shows where the options end.
    std::vector<std::string> program(std::vector<std::string> words) const {
        if (!words.empty() && words[0].starts_with('-')) throw CLI::ExtrasError({words[0]});
        const bool skip_dashes = words.empty() && !tail_.empty();
        words.insert(words.end(), tail_.begin() + skip_dashes, tail_.end());
        if (words.empty()) throw CLI::RequiredError("A program after --");
        return words;
    }

    void define_status() {
        CLI::App* command = add_command(
            &app_, "status", "Show a daemon's devices, objects, counters and recent failures",
            "status --json");
        command->add_flag("--json", json_, "Print JSON");
        command->callback([this] { print_status(target_, json_); });
    }

    void define_top() {
        CLI::App* command =
            add_command(&app_, "top", "Show live rates, and the busiest QPs", "top --interval 0.5");
        add_value(command, "--device", "NAME", target_.device, "Only this device");
        add_value(command, "--interval", "SECONDS", top_.seconds, "Between updates (default: 1)")
            ->check(CLI::Range(0.01, 3600.0));
        add_value(command, "--count", "N", top_.count, "Stop after this many updates")
            ->check(positive());
        command->callback([this] { top(target_, top_); });
    }

    void define_capture() {
        CLI::App* command =
            add_command(&app_, "capture", "Record frames as pcapng until interrupted",
                        "capture | wireshark -k -i -");
        add_value(command, "file,-w", "FILE", file_, "Where to (default: standard output)");
        add_value(command, "--device", "NAME", target_.device, "Only this device's frames");
        add_value(command, "--duration", "SECONDS", seconds_, "Stop after this long")
            ->check(CLI::Range(0.0, 1e9).description(""));
        command->callback([this] { capture(target_, file_, seconds_); });
    }

    void define_address() {
        const char* add_example = "address add 192.0.2.1/24 --vlan 100";
        CLI::App* group = add_group(&app_, "address", "Change a device's addresses", add_example);
        CLI::App* add =
            add_device_command(group, "add", "Add an address and its GIDs", add_example);
        CLI::App* del = add_device_command(group, "del", "Delete an address and its GIDs",
                                           "address del 192.0.2.1 --vlan 100");
        add_value(add, "address", "IP/PREFIX", address_.ip, "IPv4 or IPv6")->required();
        add_value(del, "address", "IP[/PREFIX]", address_.ip, "IPv4 or IPv6")->required();
        for (CLI::App* command : {add, del}) {
            add_value(command, "--vlan", "ID", address_.vlan, "1 to 4094 (default: untagged)");
            command->callback([=, this] { change_address(target_, address_, command == add); });
        }
        add_value(add, "--mac", "MAC", address_.mac, "The source MAC (default: the device's)");
        add_value(add, "--gateway", "IP", address_.gateway, "The router to other subnets");
    }

    void define_link() {
        CLI::App* group = add_group(&app_, "link", "Set a device's link up or down", "link down");
        add_device_command(group, "up", "Make the port active", "link up --device uroce0")
            ->callback([this] { set_link(target_, true); });
        add_device_command(group, "down", "Take the port down, as a pulled cable would",
                           "link down --device uroce0")
            ->callback([this] { set_link(target_, false); });
    }

    void define_fault() {
        const char* add_example = "fault add drop,opcode=ack,nth=3";
        CLI::App* group = add_group(&app_, "fault", "Change a daemon's fault rules", add_example);
        DaemonOptions& daemon = run_.daemon;
        CLI::App* add = add_command(group, "add", "Add rules", add_example);
        add_value(add, "rule", "ACTION[,KEY=VALUE]...", daemon.faults,
                  "drop, duplicate, reorder, corrupt, delay, ecn, qp-error, flap, fail or limit")
            ->required();
        add_value(add, "--seed", "N", daemon.seed, "Seed all the rules anew");
        add->callback([&] { add_faults(target_, daemon.faults, daemon.seed); });

        CLI::App* list = add_command(group, "list", "Show the rules and their hits", "fault list");
        list->add_flag("--json", json_, "Print JSON");
        list->callback([this] { list_faults(target_, json_); });
        add_command(group, "clear", "Remove every rule", "fault clear")->callback([this] {
            clear_faults(target_);
        });
    }

    void define_peer() {
        constexpr uint32_t kMost24 = 0xffffff;
        CLI::App* command = add_device_command(
            &app_, "peer", "Be the other end for a device that has no connection manager",
            "peer --interface eth1 --remote 192.0.2.9 --qpn 17 --psn 0");
        const auto add = [&](const char* name, const char* kind, auto& value, const char* help) {
            return add_value(command, name, kind, value, help);
        };
        add("--remote", "IP", peer_.remote, "The other end's address")->required();
        add("--qpn", "N", peer_.qpn, "Its QP number")->required()->check(CLI::Range(kMost24));
        add("--psn", "N", peer_.psn, "Its first PSN (default: 0)")->check(CLI::Range(kMost24));
        add("--own-psn", "N", peer_.own_psn, "Our first PSN (default: 0)")
            ->check(CLI::Range(kMost24));
        add("--type", "TYPE", peer_.type, "The kind of QP (default: rc)")
            ->transform(CLI::IsMember({"rc", "uc"}, CLI::ignore_case));
        add("--gid", "INDEX", peer_.gid, "Our GID (default: the nearest to the other end)")
            ->check(CLI::Range(255));
        add("--mtu", "BYTES", peer_.mtu, "The path MTU (default: the active one)")
            ->check(CLI::IsMember({256, 512, 1024, 2048, 4096}));
        add("--buffer", "SIZE", peer_.buffer, "The size of our buffer (default: 1 MiB)");
        add("--save", "FILE", peer_.save, "Write the buffer there in the end");
        add("--send", "OPERATION", peer_.operation, "Send these (default: only receive)")
            ->transform(CLI::IsMember({"send", "write", "read"}, CLI::ignore_case));
        add("--size", "SIZE", peer_.size, "The size of each (default: 64 KiB)");
        add("--rate", "RATE", peer_.rate, "Send no faster, such as \"100 Mb/s\"");
        add("--remote-buffer", "ADDRESS", peer_.remote_buffer, "Where to WRITE or READ");
        add("--rkey", "KEY", peer_.rkey, "The key for that");
        add("--count", "N", peer_.count, "Stop after this many completions")->check(positive());
        add("--duration", "SECONDS", peer_.seconds, "Stop after this long")
            ->check(CLI::Range(0.0, 1e9));
        add_daemon_options(command);
        command->callback([this] {
            const std::string json = nlohmann::json(peer_).dump(
                -1, ' ', false, nlohmann::json::error_handler_t::replace);
            status_ = run(target_, {.daemon = run_.daemon, .explain = true},
                          {peer_program(), json, peer_.save});
            if (status_ == kRunFailed) status_ = EXIT_FAILURE;
        });
    }

    void define_doctor() {
        CLI::App* command =
            add_command(&app_, "doctor", "Find what would keep a program from running, and the fix",
                        "doctor --config uroce.toml ib_write_bw");
        DaemonOptions& daemon = run_.daemon;
        add_value(command, "program", "PROGRAM", file_, "Check this one (default: ibv_devinfo)");
        add_value(command, "--config", "FILE", daemon.config,
                  "Check this file's devices, and start them");
        add_value(command, "--interface", "IFACE", daemon.interface,
                  "Check a device on this kernel interface, and start it");
        command->callback([&] {
            if (file_.empty() && tail_.size() > 1) file_ = tail_[1];
            if (!doctor(target_, daemon, file_)) status_ = EXIT_FAILURE;
        });
    }

    CLI::App app_{"A RoCE NIC in software, for unmodified RDMA programs.", "uroce"};
    std::vector<std::string> tail_;  // from "--" on
    Target target_;
    RunOptions run_;
    TopOptions top_;
    PeerOptions peer_;
    AddressOptions address_;
    std::string file_;
    std::optional<double> seconds_;
    bool json_ = false;
    int status_ = EXIT_SUCCESS;
};

}  // namespace
}  // namespace uroce::cli

// NOLINTNEXTLINE(bugprone-exception-escape): only a wrong definition of an option throws
int main(int argc, char** argv) { return uroce::cli::CommandLine().execute(argc, argv); }
