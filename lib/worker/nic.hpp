// What the workers and the control plane share of one device.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "addressing/receive_filter.hpp"
#include "base/best_effort.hpp"
#include "fault/injector.hpp"
#include "transport/environment.hpp"
#include "worker/capture.hpp"
#include "worker/frames.hpp"
#include "worker/port.hpp"

namespace uroce::worker {

class DeviceQueue;

using GroupMembers = std::shared_ptr<const std::vector<transport::Qp*>>;

struct Nic {
    const std::string name;
    const unsigned index;
    Port& port;
    const FramePool& pool;
    fault::Injector& faults;
    Capture& capture;
    const bool accepts_bad_icrc;
    const bool soft_roce_flush_icrc = false;

    // Any worker may call these.
    std::function<void()> wake_control;
    std::function<void(std::string)> explain_drop;
    std::function<void(const fault::Hit&)> apply_fault;

    transport::DeviceTables tables;
    std::vector<DeviceQueue*> queues;  // by worker
    std::atomic<bool> plugged_in = true;

    // For the control plane. A flood of the second kind cannot crowd out the first.
    FrameRing management_datagrams{1024};
    FrameRing other_frames{256};

    void record(Capture::Direction direction, wire::Bytes frame, std::string_view comment) const {
        best_effort([&] { capture.record(index, direction, frame, comment); });
    }
};

}  // namespace uroce::worker
