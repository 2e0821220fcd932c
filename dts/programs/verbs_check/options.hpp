// The command line of verbs-check.
#pragma once

#include <getopt.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "../verbs.hpp"

namespace verbs_check {

using uroce::fail;

enum class MemoryKind { heap, stack, data, private_file, shared_file, memfd, shm, shared };
inline constexpr std::array kMemoryNames{"heap",        "stack", "static", "file-private",
                                         "file-shared", "memfd", "shm",    "anonymous-shared"};

// In the order of ibv_wr_opcode.
inline constexpr std::array kOpcodeNames{"write", "write-imm", "send",     "send-imm",
                                         "read",  "cmp-swap",  "fetch-add"};

// What both ends must agree on.
struct Shape {
    uint32_t seed = 1;
    uint32_t type = IBV_QPT_RC;
    uint32_t mtu = 0;      // an ibv_mtu; 0 for the lesser active one
    uint32_t opcodes = 0;  // a bit for each; 0 for all that the type has
    uint32_t qps = 4;
    uint32_t depth = 16;
    uint32_t min_size = 0;
    uint32_t max_size = 20000;
    uint32_t sges = 4;
    uint32_t max_inline = 128;
    uint32_t one_way = false;
    uint32_t shared_counter = false;
    uint32_t no_fences = false;

    bool operator==(const Shape&) const = default;
};

struct Options {
    Shape shape;
    std::string server;
    std::string port = "18515";
    std::string device;
    MemoryKind memory = MemoryKind::heap;
    uint32_t gid_index = 0;
    uint32_t rounds = 20;  // 0 for no limit
    uint32_t seconds = 0;  // 0 for no limit
    uint32_t patience = 60;
    uint32_t ack_timeout = 16;
    uint32_t threads = 1;
    uint32_t srq = false;
    uint32_t extended = false;
    uint32_t events = false;
    uint32_t poll_last_byte = false;
    uint32_t late_receives = false;
};

template <size_t size>
uint32_t index_in(const std::array<const char*, size>& names, std::string_view name) {
    const auto found = std::ranges::find(names, name);
    if (found == names.end()) fail(EINVAL, "'{}' is not a choice; see --help", name);
    return found - names.begin();
}

inline uint32_t number_in(std::string_view text, uint32_t least, uint32_t most) {
    uint32_t value = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    if (error != std::errc{} || end != text.end() || value < least || value > most)
        fail(EINVAL, "'{}' is not a number from {} to {}", text, least, most);
    return value;
}

struct Flag {
    const char* name;
    char letter;
    std::string_view argument;
    std::string_view help;
    std::function<void(std::string_view)> apply;
};

inline std::vector<Flag> flags_for(Options& options) {
    using Text = std::string_view;
    constexpr uint32_t kMaxSize = 1U << 31;
    const auto number = [](uint32_t& field, uint32_t least = 0, uint32_t most = UINT32_MAX) {
        return [&field, least, most](Text text) { field = number_in(text, least, most); };
    };
    const auto set = [](uint32_t& field) { return [&field](Text) { field = true; }; };
    Shape& shape = options.shape;
    return {
        {"port", 'p', "N", "TCP port of the exchange (18515)", [&](Text t) { options.port = t; }},
        {"device", 'd', "NAME", "RDMA device (the first)", [&](Text t) { options.device = t; }},
        {"gid", 'g', "N", "GID index (0)", number(options.gid_index, 0, 255)},
        {"rounds", 'n', "N", "stop after N rounds, or with 0 at SIGTERM (20)",
         number(options.rounds)},
        {"duration", 'D', "SECONDS", "stop after this time instead",
         [&](Text t) { options.seconds = number_in(t, 1, UINT32_MAX), options.rounds = 0; }},
        {"timeout", 0, "SECONDS", "fail after so long without progress (60)",
         number(options.patience, 1, 86400)},
        {"ack-timeout", 0, "N", "the QPs' timeout attribute (16)",
         number(options.ack_timeout, 0, 31)},
        {"memory", 0, "KIND",
         "heap, stack, static, file-private, file-shared, memfd, shm or anonymous-shared",
         [&](Text t) { options.memory = static_cast<MemoryKind>(index_in(kMemoryNames, t)); }},
        {"srq", 0, "", "receive through one SRQ", set(options.srq)},
        {"extended", 'x', "", "use ibv_wr_* and ibv_cq_ex", set(options.extended)},
        {"events", 'e', "", "sleep on a completion channel", set(options.events)},
        {"threads", 0, "N", "threads that post, and poll the one CQ (1)",
         number(options.threads, 1, 256)},
        {"poll-last-byte", 0, "", "check each WRITE as soon as its last byte changes",
         set(options.poll_last_byte)},
        {"late-receives", 0, "", "post receives after the sends, which provokes RNR",
         set(options.late_receives)},
        {"no-fences", 0, "", "* never set IBV_SEND_FENCE", set(shape.no_fences)},
        {"seed", 0, "N", "* decides every operation and byte (1)", number(shape.seed)},
        {"type", 'c', "TYPE", "* rc, uc or ud (rc)",
         [&](Text t) { shape.type = IBV_QPT_RC + index_in(std::array{"rc", "uc", "ud"}, t); }},
        {"mtu", 'm', "BYTES", "* path MTU (the active one)",
         [&](Text t) {
             shape.mtu =
                 IBV_MTU_256 + index_in(std::array{"256", "512", "1024", "2048", "4096"}, t);
         }},
        {"op", 'o', "NAME",
         "* only write, write-imm, send, send-imm, read, cmp-swap or fetch-add; may repeat",
         [&](Text t) { shape.opcodes |= 1U << index_in(kOpcodeNames, t); }},
        {"qps", 'q', "N", "* QPs (4)", number(shape.qps, 1, 1U << 20)},
        {"depth", 't', "N", "* operations on each QP in a round (16)",
         number(shape.depth, 1, 1U << 15)},
        {"size", 's', "BYTES", "* the size of every message",
         [&](Text t) { shape.min_size = shape.max_size = number_in(t, 0, kMaxSize); }},
        {"min-size", 0, "BYTES", "* the smallest of the random sizes (0)",
         number(shape.min_size, 0, kMaxSize)},
        {"max-size", 0, "BYTES", "* the largest of the random sizes (20000)",
         number(shape.max_size, 0, kMaxSize)},
        {"sges", 0, "N", "* most pieces in a message (4)", number(shape.sges, 1, 32)},
        {"inline", 'I', "BYTES", "* largest inline message, or 0 for none (128)",
         number(shape.max_inline)},
        {"one-way", 0, "", "* only the client posts sends", set(shape.one_way)},
        {"shared-counter", 0, "", "* every operation adds 1 to the peer's one counter",
         set(shape.shared_counter)},
    };
}

inline void print_usage(const std::vector<Flag>& flags) {
    fmt::print(
        "Usage: verbs-check [OPTION]...          the server\n"
        "       verbs-check [OPTION]... SERVER   the client\n"
        "Runs seeded RDMA operations in both directions, and checks every byte and completion.\n"
        "Give the options marked * to both ends.\n\n");
    for (const Flag& flag : flags) {
        fmt::print("  {:3} {:22} {}\n", flag.letter ? fmt::format("-{},", flag.letter) : "",
                   fmt::format("--{} {}", flag.name, flag.argument), flag.help);
    }
}

inline void reconcile(Options& options) {
    Shape& shape = options.shape;
    constexpr uint32_t kUd = 1U << IBV_WR_SEND | 1U << IBV_WR_SEND_WITH_IMM;
    constexpr uint32_t kUc = kUd | 1U << IBV_WR_RDMA_WRITE | 1U << IBV_WR_RDMA_WRITE_WITH_IMM;
    constexpr uint32_t kRc = (1U << kOpcodeNames.size()) - 1;
    const uint32_t possible = std::array{kRc, kUc, kUd}[shape.type - IBV_QPT_RC];
    if (shape.shared_counter) shape.opcodes = 1U << IBV_WR_ATOMIC_FETCH_AND_ADD;
    if (shape.opcodes == 0) shape.opcodes = possible;
    if (shape.opcodes & ~possible) fail(EINVAL, "this type of QP lacks that operation");
    if (shape.min_size > shape.max_size) fail(EINVAL, "--max-size is below the smallest size");
    if (options.threads > 1 && (options.srq || options.events))
        fail(EINVAL, "--threads goes with neither --srq nor --events");
    if (options.late_receives && shape.type != IBV_QPT_RC) fail(EINVAL, "--late-receives needs RC");
}

// Returns nothing after --help.
inline std::optional<Options> parse_options(int argc, char** argv) {
    constexpr int kFirstLongOnly = 256;
    Options options;
    const std::vector<Flag> flags = flags_for(options);
    std::string letters = "h";
    std::vector<option> table;
    for (const Flag& flag : flags) {
        if (flag.letter)
            letters += fmt::format("{}{}", flag.letter, flag.argument.empty() ? "" : ":");
        table.push_back({flag.name, flag.argument.empty() ? no_argument : required_argument,
                         nullptr, flag.letter ? flag.letter : kFirstLongOnly + int(table.size())});
    }
    table.push_back({"help", no_argument, nullptr, 'h'});
    table.push_back({});
    for (int key; (key = getopt_long(argc, argv, letters.c_str(), table.data(), nullptr)) != -1;) {
        if (key == '?') fail(EINVAL, "see --help");
        if (key == 'h') {
            print_usage(flags);
            return std::nullopt;
        }
        flags[std::ranges::find(table, key, &option::val) - table.begin()].apply(optarg ? optarg
                                                                                        : "");
    }
    if (argc - optind > 1) fail(EINVAL, "more than one server is named");
    if (optind < argc) options.server = argv[optind];
    reconcile(options);
    return options;
}

}  // namespace verbs_check
