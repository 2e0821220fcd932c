#include "options.hpp"

#include <algorithm>

#include "abi/exit_status.hpp"
#include "abi/socket.hpp"
#include "base/error.hpp"
#include "base/output.hpp"
#include "config/command_line.hpp"
#include "config/values.hpp"

namespace uroce::app {

Options parse_options(int argc, char** argv) {
    Options options{.socket = abi::default_socket_path()};
    std::string file, interface;
    std::vector<std::string> faults;
    std::optional<uint64_t> seed;

    CLI::App app(
        "Run uroce's daemon, the process that acts as the RoCE NIC\n"
        "`uroce run` starts one when it needs to. Start your own to keep it running, or to choose "
        "its cores and DPDK ports. Programs then use it with `uroce run --socket PATH`.\n"
        "The arguments before `--` go to DPDK's Environment Abstraction Layer (EAL). Each core "
        "that you give EAL with `-l` runs one worker, a thread that sends and receives frames.",
        "dpdk-uroce [EAL ARGUMENT]... --");
    app.footer(R"(Example:
  dpdk-uroce -l 0 --no-huge -m 256 --no-pci --no-shconf -- --socket uroce.sock

Exit status:
  0  It was stopped by SIGINT, SIGTERM, SIGHUP or --linger
  1  It failed: for example, the configuration is wrong, a port did not open,
     or the capture could not be written
  2  The command line is wrong
  3  Another daemon is already using the socket)");
    set_up_command_line(app, "dpdk-uroce");
    app.add_option("--config", file,
                   "Read the devices and other settings from this TOML file (default: one device, "
                   "uroce0, whose frames stay inside the daemon)")
        ->type_name("FILE");
    app.add_option("--socket", options.socket,
                   "Listen for programs on this Unix socket (default: the one where your `uroce` "
                   "commands look first)")
        ->type_name("PATH");
    app.add_option("--interface", interface,
                   "Send and receive the first device's frames on this network interface. Needs "
                   "CAP_NET_RAW")
        ->type_name("IFACE");
    app.add_option("--pcap", options.pcap, "Record every frame in this pcapng file")
        ->type_name("FILE");
    app.add_option("--fault", faults,
                   "Inject the faults that this rule describes; see `uroce fault add --help`. May "
                   "be repeated")
        ->type_name("RULE")
        ->allow_extra_args(false);
    add_value(&app, "--seed", "N", seed,
              "Seed the fault rules' random choices (default: the configuration's seed, or 0)");
    add_value(&app, "--linger", "SECONDS", options.linger,
              "Exit once no program has used the daemon for this long (default: keep running)");
    add_value(&app, "--ready-fd", "FD", options.ready_fd,
              "Write one byte to this file descriptor when the daemon is ready for programs");
    add_value(&app, "--listen-fd", "FD", options.listen_fd,
              "Listen on this inherited socket, which is already bound, instead of making one");

    char** const end = argv + argc;
    char** dashes = std::find(argv, end, std::string_view("--"));
    // Without "--", these are ours rather than EAL's.
    const std::string first = argc > 1 ? argv[1] : "";
    if (first.starts_with('-') && app.get_option_no_throw(first.substr(0, first.find('='))))
        dashes = argv;
    options.eal.assign(argv, std::max(dashes, argv + 1));
    try {
        if (dashes != end) app.parse(static_cast<int>(end - dashes), dashes);
    } catch (const CLI::ParseError& error) {
        if (app.exit(error)) std::exit(abi::kUsageError);
        flush_output();
        std::exit(EXIT_SUCCESS);
    }

    config::Config& config = options.config;
    if (!file.empty()) config = config::load(file);
    if (!interface.empty()) {
        if (!config.devices[0].on_switch())
            fail(EINVAL, "--interface: {} already gives {} a port or an interface", file,
                 config.devices[0].name);
        config.devices[0].interface = config::parse_interface_name(interface);
    }
    for (const std::string& rule : faults) config.faults.push_back(fault::parse_rule(rule));
    config.seed = seed.value_or(config.seed);
    return options;
}

}  // namespace uroce::app
