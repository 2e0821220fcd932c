// One device with two running workers. The test is its peer, its program and its control plane.
#pragma once

#include <rte_mempool.h>

#include <numeric>
#include <thread>

#include "held_port.hpp"
#include "support/eal.hpp"
#include "worker/device_queue.hpp"
#include "worker/worker.hpp"

namespace uroce::worker {

using namespace std::chrono_literals;
using transport::Counter;
using Psns = std::vector<uint32_t>;

// The limit only keeps a broken worker from hanging the suite.
inline bool eventually(const std::function<bool()>& is_true) {
    for (const Time limit = Clock::now() + 20s; Clock::now() < limit;) {
        if (is_true()) return true;
        std::this_thread::sleep_for(100us);
    }
    return false;
}

inline Psns psns_of(const Frames& frames) {
    Psns psns;
    for (const Frame& frame : frames) psns.push_back(test::parse_valid(frame).headers.psn.value());
    return psns;
}

inline Psns first_psns(size_t count) {
    Psns psns(count);
    std::iota(psns.begin(), psns.end(), 0);
    return psns;
}

// Every test gives back every mbuf.
struct CheckedPool : test::NeedsEal, FramePool {
    CheckedPool() : FramePool(4095) {}
    ~CheckedPool() { CHECK(rte_mempool_full(get())); }
};

struct NicOptions {
    bool port_signals_arrivals = true;
    bool accepts_bad_icrc = false;
    bool with_helper = false;
};

class RunningNic {
public:
    static constexpr uint32_t kPeerQpn = 77;
    static constexpr uint32_t kMtu = 1024;

    explicit RunningNic(const NicOptions& options = {})
        : port(pool, options.port_signals_arrivals),
          nic{"nic", 0, port, pool, faults, capture, options.accepts_bad_icrc} {
        nic.wake_control = [this] { ++control_wakes; };
        nic.explain_drop = [this](std::string text) { note(std::move(text)); };
        nic.apply_fault = [this](const fault::Hit& hit) {
            note(fmt::format("{} hit QP {}", hit.rule, hit.qpn));
        };
        nic.tables.keys.insert(region.entry);
        const auto filter =
            std::make_shared<addressing::ReceiveFilter>(addressing::GidTable().updated(
                {.mac = inbound.ethernet.destination, .addresses = {{inbound.destination, 24}}}));
        for (const unsigned index : {0, 1}) {
            Worker& worker = workers.emplace_back(index, false);
            DeviceQueue& queue = queues.emplace_back(nic, worker);
            queue.set_filter(filter);
            nic.queues.push_back(&queue);
            worker.add_queue(queue);
            Bell& bell = bells_.emplace_back();
            worker.add_doorbell(bell.doorbell, queue, bell.wake_event.get());
            bell.doorbell.worker_asleep = 0;  // until it has started, and gone to sleep
        }
        for (Worker& worker : workers)
            threads_.emplace_back([&worker, options] { worker.run(options.with_helper); });
    }
    ~RunningNic() {
        for (Worker& worker : workers) worker.stop();
        threads_.clear();
        for (transport::Qp& qp : qps_) queues[qp.engine].engine().remove(qp);
    }

    // In RTS, with 0 as both first PSNs. It never resends by itself.
    transport::Qp& add_qp(unsigned worker, ibv_qp_type type = IBV_QPT_RC) {
        transport::Engine& engine = queues[worker].engine();
        transport::Qp& qp =
            qps_.emplace_back(engine.environment(), worker,
                              transport::QpSetup{.number = nic.tables.qps.next_number(),
                                                 .type = type,
                                                 .pd = test::kPd,
                                                 .send_ring = rings_.emplace_back(4, 256),
                                                 .receive_ring = rings_.emplace_back(4, 256),
                                                 .send_cq = &cq_.queue,
                                                 .receive_cq = &cq_.queue,
                                                 .raise = [](ibv_event_type) {},
                                                 .explain = [](abi::Blame, const std::string&) {}});
        const test::Connection how{.psn = 0, .timeout = 0};
        workers[worker].call([&] {
            for (const auto& step : test::steps_to_connect(type, kPeerQpn, outbound, how))
                engine.modify(qp, step);
        });
        nic.tables.qps.insert(qp);
        return qp;
    }
    // An empty SEND on the newest QP, as the verbs library posts it.
    void post() {
        const abi::Ring& ring = rings_[rings_.size() - 2];
        const uint32_t index = ring.header().produced;
        wire::store_raw(ring.slot(index), abi::SendWqe{.opcode = IBV_WR_SEND});
        Bell& bell = bells_[qps_.back().engine];
        if (ring.publish_needs_doorbell(index + 1) &&
            bell.doorbell.ring_needs_wake(qps_.back().number))
            ::eventfd_write(bell.wake_event.get(), 1);
    }

    // From the peer. Each WRITE has the low byte of its PSN as its payload, and a place of its own.
    Frame write(uint32_t qpn, uint32_t psn) const { return write(qpn, psn, inbound); }
    Frame write(uint32_t qpn, uint32_t psn, const wire::Envelope& envelope) const {
        wire::Headers headers = request(wire::Operation::write_only, qpn, psn, 1);
        headers.address += psn;
        return test::build_frame(envelope, headers, std::array{static_cast<uint8_t>(psn)});
    }
    Frame read(uint32_t qpn, uint32_t frames) const {
        return test::build_frame(inbound,
                                 request(wire::Operation::read_request, qpn, 0, frames * kMtu));
    }

    // To the peer, as the control plane sends.
    void send(const Psns& psns) { send(psns, outbound.next_hop->target); }
    void send(const Psns& psns, uint64_t target) {
        workers[0].call([&] {
            for (const uint32_t psn : psns)
                queues[0].send(write(kPeerQpn, psn, outbound.envelope), target);
        });
    }

    // Waits on the port alone, since a call to a worker could make up for a lost wake-up.
    Frames await_sent(size_t count) {
        REQUIRE(eventually([&] { return port.sent_count() >= count; }));
        return port.take_sent();
    }
    // A call runs on the caller's thread only while its worker sleeps, or before it starts.
    void await_sleep() {
        for (Worker& worker : workers)
            REQUIRE(eventually([&] {
                if (!bells_[worker.index].doorbell.worker_asleep) return false;
                std::thread::id ran_on;
                worker.call([&] { ran_on = std::this_thread::get_id(); });
                return ran_on == std::this_thread::get_id();
            }));
    }
    uint64_t count(Counter counter, unsigned worker = 0) {
        uint64_t value = 0;
        workers[worker].call([&] { value = queues[worker].counters()[counter]; });
        return value;
    }
    void await_count(Counter counter, uint64_t value, unsigned worker = 0) {
        eventually([&] { return count(counter, worker) >= value; });
        REQUIRE(count(counter, worker) == value);
    }
    // What the workers have told the control plane in words.
    std::vector<std::string> notes() {
        const std::scoped_lock lock(notes_lock_);
        return notes_;
    }

    const addressing::Path outbound = test::path_between(1, 2);
    const wire::Envelope inbound = test::path_between(2, 1).envelope;
    test::LocalMemory memory;
    test::Region region{memory, 0x4200, 4 << 20, test::kAllAccess, test::kPd};
    CheckedPool pool;
    HeldPort port;
    fault::Injector faults;
    Capture capture;
    Nic nic;
    std::deque<Worker> workers;
    std::deque<DeviceQueue> queues;
    std::atomic<unsigned> control_wakes = 0;

private:
    struct Bell {
        abi::Doorbell doorbell{};
        Fd wake_event{::eventfd(0, EFD_CLOEXEC)};
    };

    wire::Headers request(wire::Operation operation, uint32_t qpn, uint32_t psn,
                          uint32_t length) const {
        return {.opcode = wire::opcode(wire::Service::rc, operation),
                .migrated = true,
                .ack_requested = true,
                .destination_qp = wire::Qpn{qpn},
                .psn = wire::Psn(psn),
                .rkey = region.key,
                .length = length,
                .address = region.address()};
    }
    void note(std::string text) {
        const std::scoped_lock lock(notes_lock_);
        notes_.push_back(std::move(text));
    }

    test::Cq cq_{4};  // nothing completes in these tests
    std::deque<test::OwnedRing> rings_;
    std::deque<transport::Qp> qps_;
    std::deque<Bell> bells_;
    std::mutex notes_lock_;
    std::vector<std::string> notes_;
    std::vector<std::jthread> threads_;
};

}  // namespace uroce::worker
