#include "telemetry.hpp"

#include <rte_telemetry.h>
#include <rte_version.h>

#include <future>

namespace uroce::app {
namespace {

// DPDK's callbacks carry no state, and run on a thread of their own.
std::mutex server_lock;
server::Server* served = nullptr;

int list_devices(const char* /*command*/, const char* /*parameters*/, rte_tel_data* reply) {
    const std::scoped_lock lock(server_lock);
    if (!served) return -1;
    rte_tel_data_start_array(reply, RTE_TEL_STRING_VAL);
    for (const objects::Device& device : served->devices)
        rte_tel_data_add_array_string(reply, device.name().c_str());
    return 0;
}

int read_counters(const char* /*command*/, const char* device, rte_tel_data* reply) try {
    const std::scoped_lock lock(server_lock);
    if (!served) return -1;
    using Counters = std::vector<std::pair<std::string_view, uint64_t>>;
    const auto task = std::make_shared<std::packaged_task<Counters()>>(
        [server = served, name = std::string(device ? device : "")] {
            return server->device(name).counters();
        });
    std::future<Counters> counters = task->get_future();
    served->services.loop.post([task] { (*task)(); });
    if (counters.wait_for(std::chrono::seconds(2)) != std::future_status::ready) return -1;

    rte_tel_data_start_dict(reply);
    for (const auto& [name, value] : counters.get())
#if RTE_VERSION >= RTE_VERSION_NUM(23, 3, 0, 0)
        rte_tel_data_add_dict_uint(reply, std::string(name).c_str(), value);
#else
        rte_tel_data_add_dict_u64(reply, std::string(name).c_str(), value);
#endif
    return 0;
} catch (const std::exception&) {
    return -1;
}

}  // namespace

Telemetry::Telemetry(server::Server& server) {
    const std::scoped_lock lock(server_lock);
    served = &server;
    rte_telemetry_register_cmd("/uroce/list", list_devices, "Returns the devices' names.");
    rte_telemetry_register_cmd("/uroce/counters", read_counters,
                               "Returns a device's counters. Parameters: its name");
}

Telemetry::~Telemetry() {
    const std::scoped_lock lock(server_lock);
    served = nullptr;
}

}  // namespace uroce::app
