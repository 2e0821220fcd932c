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

constexpr const char* kDescription =
    "Run RDMA programs on a RoCE NIC in software\n"
    "The NIC is a background process, the daemon. `uroce run` starts it if necessary, and runs an "
    "unmodified libibverbs or librdmacm program on its devices. Most other commands look at a "
    "running daemon, or change it. `uroce COMMAND --help` describes each.";

constexpr const char* kExitStatuses = R"(
Exit status:
  0    The command succeeded
  1    It failed: for example, no daemon is running
  2    The command line is wrong)";

constexpr const char* kRunExitStatuses = R"(
Exit status:
  any  The program's own status, or the signal that ended it
  2    The command line is wrong
  3    The program succeeded, but --strict found a problem
  125  The daemon could not be started or reached, or the capture could not be
       written
  126  The program could not be executed
  127  The program was not found)";

constexpr const char* kEnvironment = R"(

Environment:
  UROCE_SOCKET  The default for --socket. `uroce run` sets it for its program
  UROCE_DEVICE  The default for --device. `uroce run` sets it for its program)";

class CommandLine {
public:
    CommandLine() {
        app_.require_subcommand(0, 1)->ignore_case();
        set_up_command_line(app_, "uroce");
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

    static CLI::Validator positive() { return CLI::Range(int64_t{1}, INT64_MAX); }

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
                  "Use the daemon that listens on this socket (default: $UROCE_SOCKET, or else the "
                  "daemon that your commands share)");
        return command;
    }

    CLI::App* add_device_command(CLI::App* parent, const char* name, const char* help,
                                 const char* example) {
        CLI::App* command = add_command(parent, name, help, example);
        add_value(command, "--device", "NAME", target_.device,
                  "Use this uroce device (default: $UROCE_DEVICE, or else the daemon's first)");
        return command;
    }

    void add_daemon_options(CLI::App* command) {
        DaemonOptions& daemon = run_.daemon;
        const auto add = [&](const char* name, const char* kind, auto& value, const char* help) {
            return add_value(command, name, kind, value, help)
                ->group("Options for a private daemon");
        };
        add("--config", "FILE", daemon.config,
            "Read its devices and other settings from this TOML file");
        add("--interface", "IFACE", daemon.interface,
            "Send and receive frames on this network interface, to reach other machines. Needs "
            "CAP_NET_RAW");
        add("--pcap", "FILE", daemon.pcap, "Record every frame in this pcapng file");
        add("--fault", "RULE", daemon.faults,
            "Inject the faults that this rule describes, such as drop,rate=0.01; see `uroce fault "
            "add --help`. May be repeated")
            ->allow_extra_args(false);
        add("--seed", "N", daemon.seed,
            "Seed the fault rules' random choices (default: 0). This option alone starts no "
            "private daemon");
    }

    void define_run() {
        const char* example = "run --explain -- ib_write_bw 127.0.0.1";
        CLI::App* command = add_command(
            &app_, "run",
            "Run a program on uroce's devices\n"
            "The program and its children see uroce's RDMA devices in place of the machine's. Your "
            "commands normally share one daemon, which starts when it is needed. So a server and a "
            "client in two terminals can reach each other, and no frame leaves the daemon.\n"
            "With `--config`, `--interface`, `--pcap` or `--fault`, the command gets a private "
            "daemon instead: one that serves only this program and its children, and ends with "
            "them. To run both a server and a client on it, start them from one shell or script.",
            example);
        set_example(command, example, kRunExitStatuses);
        add_value(command, "--device", "NAME", target_.device,
                  "Let the program see only this device");
        add_daemon_options(command);
        command->add_flag("--explain", run_.explain,
                          "Print the cause of each failed verb, error completion and dropped frame "
                          "on standard error");
        command->add_flag("--strict", run_.strict,
                          "List the verbs that the program misused and the objects that it did not "
                          "destroy, and exit with 3 if there are any");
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
        CLI::App* command =
            add_command(&app_, "status", "Show the devices, QPs, counters and recent failures",
                        "status --json");
        command->add_flag("--json", json_, "Print JSON, with every counter and more QPs");
        command->callback([this] { print_status(target_, json_); });
    }

    void define_top() {
        CLI::App* command = add_command(
            &app_, "top", "Show live traffic rates, by device and by QP", "top --interval 0.5");
        add_value(command, "--device", "NAME", target_.device, "Show only this device");
        add_value(command, "--interval", "SECONDS", top_.seconds,
                  "Wait this long between updates, from 0.01 to 3600 (default: 1)")
            ->check(CLI::Range(0.01, 3600.0));
        add_value(command, "--count", "N", top_.count,
                  "Stop after this many updates (default: at Ctrl-C)")
            ->check(positive());
        command->callback([this] { top(target_, top_); });
    }

    void define_capture() {
        CLI::App* command =
            add_command(&app_, "capture",
                        "Record a running daemon's frames for Wireshark\n"
                        "To record a program from its first frame, use `uroce run --pcap` instead.",
                        "capture | wireshark -k -i -");
        add_value(command, "file,-w", "FILE", file_,
                  "Write the frames to this pcapng file (default: standard output)");
        add_value(command, "--device", "NAME", target_.device, "Record only this device's frames");
        add_value(command, "--duration", "SECONDS", seconds_,
                  "Stop after this long (default: at Ctrl-C)")
            ->check(CLI::Range(0.0, 1e9));
        command->callback([this] { capture(target_, file_, seconds_); });
    }

    void define_address() {
        const char* add_example = "address add 192.0.2.1/24 --vlan 100";
        CLI::App* group =
            add_group(&app_, "address", "Add or delete a device's IP addresses", add_example);
        CLI::App* add =
            add_device_command(group, "add",
                               "Give a device another IP address\n"
                               "The device gets a GID for it, and programs get "
                               "IBV_EVENT_GID_CHANGE. The machine's own interfaces do not change.",
                               add_example);
        CLI::App* del =
            add_device_command(group, "del", "Remove an IP address, and its GIDs, from a device",
                               "address del 192.0.2.1 --vlan 100");
        add_value(add, "address", "IP/PREFIX", address_.ip,
                  "An IPv4 or IPv6 address, and the length of its subnet's prefix")
            ->required();
        add_value(del, "address", "IP[/PREFIX]", address_.ip,
                  "One of the device's addresses, as `uroce status` lists them")
            ->required();
        for (CLI::App* command : {add, del}) {
            add_value(command, "--vlan", "ID", address_.vlan,
                      "The address is on this VLAN, from 1 to 4094 (default: untagged)");
            command->callback([=, this] { change_address(target_, address_, command == add); });
        }
        add_value(add, "--mac", "MAC", address_.mac,
                  "Use this MAC for the address (default: the device's)");
        add_value(add, "--gateway", "IP", address_.gateway,
                  "Reach other subnets through this router");
    }

    void define_link() {
        CLI::App* group = add_group(&app_, "link", "Set a device's link up or down", "link down");
        add_device_command(group, "up",
                           "Bring a device's link up again\n"
                           "Programs get IBV_EVENT_PORT_ACTIVE.",
                           "link up --device uroce0")
            ->callback([this] { set_link(target_, true); });
        add_device_command(group, "down",
                           "Take a device's link down, as if its cable were pulled\n"
                           "Programs get IBV_EVENT_PORT_ERR, and the device's frames are lost.",
                           "link down --device uroce0")
            ->callback([this] { set_link(target_, false); });
    }

    void define_fault() {
        const char* add_example = "fault add drop,opcode=ack,nth=3";
        CLI::App* group = add_group(
            &app_, "fault", "Lose or damage frames, or make verbs fail, on purpose", add_example);
        DaemonOptions& daemon = run_.daemon;
        CLI::App* add = add_command(
            group, "add",
            "Add fault rules to a running daemon\n"
            "A rule has the form `ACTION[,KEY=VALUE]...`. The actions `drop`, `duplicate`, "
            "`reorder`, `corrupt`, `delay` and `ecn` act on frames. `qp-error` puts a QP in the "
            "error state, and `flap` takes the link down for a while. `fail,verb=reg_mr` makes a "
            "verb fail, and `limit,max_qp=16` lowers one of the device's limits.\n"
            "The keys `opcode`, `qpn`, `psn`, `vlan` and `device` choose which frames match. A "
            "rule fires on every match, unless you give `rate` (a probability), `nth` (only that "
            "match) or `count` (at most so many). `time=20ms` sets how long a delay or a flap "
            "lasts. The manual's page faults.md has the details.",
            add_example);
        add_value(add, "rule", "RULE", daemon.faults, "A rule, such as drop,rate=0.01")->required();
        add_value(add, "--seed", "N", daemon.seed,
                  "Restart the random choices of all rules, old and new, from this seed");
        add->callback([&] { add_faults(target_, daemon.faults, daemon.seed); });

        CLI::App* list = add_command(
            group, "list", "Show each fault rule, and how often it has fired", "fault list");
        list->add_flag("--json", json_, "Print JSON instead of a table");
        list->callback([this] { list_faults(target_, json_); });
        add_command(group, "clear", "Remove every fault rule", "fault clear")->callback([this] {
            clear_faults(target_);
        });
    }

    void define_peer() {
        constexpr uint32_t kMost24 = 0xffffff;
        CLI::App* command = add_device_command(
            &app_, "peer",
            "Connect a QP by hand to an FPGA or other RoCE device\n"
            "This is for testing a remote device that has no connection manager. You give the "
            "address and QP number that the remote device uses. uroce creates a QP and a buffer, "
            "and prints the values to program into that device: its own address, QP number and "
            "first PSN, and the buffer's address and R_Key. It then answers the device's SENDs, "
            "WRITEs, READs and atomics, and prints the traffic each second.\n"
            "To reach the device, give `--interface` or `--config`. As with `uroce run`, that "
            "starts a private daemon, which serves only this command.",
            "peer --interface eth1 --remote 192.0.2.9 --qpn 17 --psn 0");
        const char* group = "Options";
        const auto add = [&](const char* name, const char* kind, auto& value, const char* help) {
            return add_value(command, name, kind, value, help)->group(group);
        };
        add("--remote", "IP", peer_.remote,
            "The remote device's IPv4 or IPv6 address, which is its GID")
            ->required();
        add("--qpn", "N", peer_.qpn,
            "The number of the remote device's QP, to which uroce sends its frames (dest_qp_num)")
            ->required()
            ->check(CLI::Range(kMost24));
        add("--buffer", "SIZE", peer_.buffer, "Make uroce's buffer this large (default: 1 MiB)");
        add("--save", "FILE", peer_.save, "Write the buffer's contents to this file at the end");
        add("--count", "N", peer_.count,
            "Stop after this many receive completions or, with --send, send completions")
            ->check(positive());
        add("--duration", "SECONDS", peer_.seconds, "Stop after this long (default: at Ctrl-C)")
            ->check(CLI::Range(0.0, 1e9));

        group = "Options for the connection";
        add("--type", "TYPE", peer_.type, "The QP's type: rc or uc (default: rc)")
            ->transform(CLI::IsMember({"rc", "uc"}, CLI::ignore_case));
        add("--psn", "N", peer_.psn,
            "The PSN of the remote device's first request (rq_psn; default: 0)")
            ->check(CLI::Range(kMost24));
        add("--own-psn", "N", peer_.own_psn,
            "The PSN of uroce's first request (sq_psn; default: 0)")
            ->check(CLI::Range(kMost24));
        add("--gid", "INDEX", peer_.gid,
            "Send from this entry of uroce's GID table (default: the one that shares the longest "
            "prefix with --remote)")
            ->check(CLI::Range(255));
        add("--mtu", "BYTES", peer_.mtu,
            "The path MTU: 256, 512, 1024, 2048 or 4096 (default: the port's active MTU)")
            ->check(CLI::IsMember({256, 512, 1024, 2048, 4096}));

        group = "Options for sending";
        add("--send", "OPERATION", peer_.operation,
            "Keep sending requests of this kind: send, write or read (default: only answer)")
            ->transform(CLI::IsMember({"send", "write", "read"}, CLI::ignore_case));
        add("--size", "SIZE", peer_.size, "Make each message this long (default: 64 KiB)");
        add("--rate", "RATE", peer_.rate, "Send no faster than this, such as \"100 Mb/s\"");
        add("--remote-buffer", "ADDRESS", peer_.remote_buffer,
            "The address in the remote device's memory that WRITEs and READs go to. Both need it");
        add("--rkey", "KEY", peer_.rkey, "The R_Key of that memory, which they need too");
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
            add_command(&app_, "doctor",
                        "Check that programs can run, and say how to fix what is wrong\n"
                        "It checks the installation and the machine, tries a daemon, and looks at "
                        "whether a program can load uroce's libraries.",
                        "doctor --config uroce.toml ib_write_bw");
        DaemonOptions& daemon = run_.daemon;
        add_value(command, "program", "PROGRAM", file_,
                  "The program to check. It is not run (default: ibv_devinfo)");
        add_value(command, "--config", "FILE", daemon.config,
                  "Check this configuration file, and try a daemon with its devices");
        add_value(command, "--interface", "IFACE", daemon.interface,
                  "Check this network interface, and try a daemon on it");
        command->callback([&] {
            if (file_.empty() && tail_.size() > 1) file_ = tail_[1];
            if (!doctor(target_, daemon, file_)) status_ = EXIT_FAILURE;
        });
    }

    CLI::App app_{kDescription, "uroce"};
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
