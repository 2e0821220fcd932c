#include "server/status.hpp"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "objects/queue_pair.hpp"
#include "server/server.hpp"
#include "transport/qp_transitions.hpp"

namespace uroce::server {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMostQpsListed = 1024;

Json gids_of(const objects::Device& device) {
    Json gids = Json::array();
    for (const addressing::GidEntry& gid : device.stack().gids())
        gids.push_back({{"index", gid.index},
                        {"gid", gid.address.to_string()},
                        {"type", gid.type == wire::RoceType::v2 ? "v2" : "v1"},
                        {"vlan", gid.vlan.tagged() ? Json(gid.vlan.value()) : Json()},
                        {"mac", gid.mac.to_string()}});
    return gids;
}

Json objects_of(const objects::Device& device) {
    Json objects{{"contexts", device.contexts.size()}};
    for (size_t kind = 0; kind < objects::kKinds.size(); ++kind) {
        size_t count = 0;
        for (const objects::Context* context : device.contexts)
            count += context->count(objects::Kind(kind));
        objects[std::string(objects::kKinds[kind].plural)] = count;
    }
    return objects;
}

// Null for a process that has ended, or that the daemon cannot see.
Json process_name(pid_t pid) {
    std::string name;
    return std::getline(std::ifstream(fmt::format("/proc/{}/comm", pid)), name) ? Json(name)
                                                                                : Json();
}

// Those that have carried the most.
Json qps_of(objects::Device& device, const objects::Viewer& viewer) {
    std::vector<std::pair<const objects::QueuePair*, transport::QpCounters>> qps;
    qps.reserve(device.qps.size());
    for (unsigned worker = 0; worker < device.qps_on_worker.size(); ++worker)
        device.on_worker(worker, [&](transport::Engine&) {
            for (const auto& [number, pair] : device.qps)
                if (pair->qp.engine == worker && viewer.may_see(pair->owner()))
                    qps.emplace_back(pair, pair->qp.counters());
        });
    std::ranges::stable_sort(qps, std::greater(), [](const auto& entry) {
        return entry.second.sent_bytes + entry.second.rcvd_bytes;
    });

    Json list = Json::array();
    std::map<pid_t, Json> names;
    for (const auto& [pair, counters] :
         std::span(qps).first(std::min(qps.size(), kMostQpsListed))) {
        const pid_t pid = pair->owner().pid;
        if (!names.contains(pid)) names[pid] = process_name(pid);
        const fault::Connection* connection = pair->connection();
        list.push_back({{"qpn", pair->qp.number},
                        {"type", objects::name_of(pair->qp.type())},
                        {"state", transport::name_of(pair->qp.state())},
                        {"peer", connection ? Json(connection->peer.to_string()) : Json()},
                        {"peer_qpn", connection ? Json(connection->peer_qpn) : Json()},
                        {"pid", pid},
                        {"process", names[pid]},
                        {"worker", pair->qp.engine},
                        {"sent_pkts", counters.sent_pkts},
                        {"sent_bytes", counters.sent_bytes},
                        {"rcvd_pkts", counters.rcvd_pkts},
                        {"rcvd_bytes", counters.rcvd_bytes},
                        {"retransmitted_pkts", counters.retransmitted_pkts},
                        {"dropped_pkts", counters.dropped_pkts}});
    }
    return list;
}

Json status_of(objects::Device& device, const objects::Viewer& viewer) {
    Json counters;
    for (const auto& [name, value] : device.counters()) counters[std::string(name)] = value;
    const addressing::Settings& settings = device.stack().settings();
    return {{"name", device.name()},
            {"port", device.port_description()},
            {"mac", settings.mac.to_string()},
            {"mtu", settings.mtu},
            {"active_mtu", device.active_mtu().bytes()},
            {"link", device.link().up ? "up" : "down"},
            {"gids", gids_of(device)},
            {"objects", objects_of(device)},
            {"counters", counters},
            {"qps", qps_of(device, viewer)}};
}

Json status_of(const CmService& service, const objects::Viewer& viewer) {
    const cm::Census census = service.census();
    Json listeners = Json::array();
    for (const cm::Census::Listener& listener : census.listeners)
        if (viewer.may_see(owner_of(listener.owner)))
            listeners.push_back({{"address", listener.address.to_string()},
                                 {"port_space", listener.port_space},
                                 {"pid", listener.owner.pid}});
    const cm::Counters& counters = census.counters;
    return {{"channels", census.channels},
            {"ids", census.ids},
            {"memberships", census.memberships},
            {"connections", census.connections},
            {"time_wait", census.time_wait},
            {"listeners", listeners},
            {"counters",
             {{"sent", counters.sent},
              {"received", counters.received},
              {"retries", counters.retries},
              {"duplicates", counters.duplicates},
              {"malformed", counters.malformed + service.misaddressed()},
              {"unmatched", counters.unmatched}}}};
}

}  // namespace

std::string status_json(Server& server, const objects::Viewer& viewer) {
    const objects::Services& services = server.services;
    const auto has_context = [](const auto& entry) { return entry.second->context != nullptr; };
    Json status{{"pid", ::getpid()},
                {"workers", services.workers.size()},
                {"clients", std::ranges::count_if(server.sessions, has_context)},
                {"capture_lost_pkts", services.capture.lost()},
                {"devices", Json::array()},
                {"connection_manager", status_of(*server.cm, viewer)},
                {"faults", Json::array()},
                {"explanations", Json::array()}};
    for (objects::Device& device : server.devices)
        status["devices"].push_back(status_of(device, viewer));
    for (const auto& [rule, hits] : services.faults.hits_by_rule())
        status["faults"].push_back({{"rule", rule}, {"hits", hits}});
    for (const auto& [time, owner, text] : services.explanations.recent(viewer))
        status["explanations"].push_back(
            {{"age_s", (Clock::now() - time) / std::chrono::seconds(1)},
             {"pid", owner.pid ? Json(owner.pid) : Json()},
             {"text", text}});
    return status.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace uroce::server
