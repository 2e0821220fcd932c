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

    CLI::App app("The uroce daemon: a RoCE NIC as a DPDK application. Each lcore is a worker.",
                 "dpdk-uroce [EAL arguments] --");
    app.footer(R"(Example:
  dpdk-uroce -l 0 --no-huge -m 256 --no-pci --no-shconf -- --socket uroce.sock

Exit status:
  0  Stopped by SIGINT, SIGTERM, SIGHUP or --linger
  1  Failure, such as a wrong configuration, a port that does not open or an unwritten capture
  2  A wrong command line
  3  Another daemon has the socket)");
    escape_usage_errors(app);
    app.set_version_flag("--version", "dpdk-uroce " UROCE_VERSION);
    app.add_option("--config", file, "The devices, as TOML")->type_name("FILE");
    app.add_option("--socket", options.socket, "Where to serve (default: this user's default)")
        ->type_name("PATH");
    app.add_option("--interface", interface, "Put the first device on this kernel interface")
        ->type_name("IFACE");
    app.add_option("--pcap", options.pcap, "Record every frame as pcapng")->type_name("FILE");
    app.add_option("--fault", faults, "Add a fault rule")
        ->type_name("RULE")
        ->allow_extra_args(false);
    add_value(&app, "--seed", "N", seed, "The seed of the fault rules");
    add_value(&app, "--linger", "SECONDS", options.linger, "Exit this long after the last client");
    add_value(&app, "--ready-fd", "FD", options.ready_fd, "Write a byte there once serving");
    add_value(&app, "--listen-fd", "FD", options.listen_fd, "Take over this socket, already bound");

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
