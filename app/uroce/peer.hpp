// `uroce peer` runs the program uroce-peer, which alone needs libibverbs, with these as JSON.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

template <class Value>
struct nlohmann::adl_serializer<std::optional<Value>> {
    static void to_json(json& to, const std::optional<Value>& from) {
        if (from) to = *from;
    }
    static void from_json(const json& from, std::optional<Value>& to) {
        if (!from.is_null()) to = from.get<Value>();
    }
};

namespace uroce::cli {

struct PeerOptions {
    std::string remote;
    uint32_t qpn = 0;
    uint32_t psn = 0;
    uint32_t own_psn = 0;
    std::string type = "rc";
    std::optional<int> gid;
    std::optional<uint32_t> mtu;
    std::string buffer = "1 MiB";
    std::string save;  // an argument of its own, since a file name need not be UTF-8

    std::string operation;  // "send", "write" or "read"; a sink has none
    std::string size = "64 KiB";
    std::string rate;
    std::optional<uint64_t> remote_buffer;
    std::optional<uint32_t> rkey;
    std::optional<uint64_t> count;
    std::optional<double> seconds;
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PeerOptions, remote, qpn, psn, own_psn, type, gid, mtu, buffer,
                                   operation, size, rate, remote_buffer, rkey, count, seconds)

}  // namespace uroce::cli
