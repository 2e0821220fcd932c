// One turn of a worker: a burst of frames in and a burst out, on each device. No copy is
// outstanding when a turn ends.
#include "worker/device_queue.hpp"
#include "worker/worker.hpp"

namespace uroce::worker {

using sched::WorkerPolicy;

template <class Step>
void Worker::for_each_queue(Step step) const {
    for (DeviceQueue* queue : queues_) std::invoke(step, *queue);
}

bool Worker::turn(Time now) {
    for (const Bell& bell : bells_)
        bell.doorbell->collect([&](uint32_t qp_index) { bell.queue->on_doorbell(qp_index); });
    for (DeviceQueue* queue : queues_) queue->begin_turn(now);

    was_helped_ = false;
    if (!helper_ || !policy_.may_use_helper(now)) {
        move_frames_alone();
    } else if (move_frames_with_helper()) {
        policy_.note_helper_turn(now, Clock::now(), was_helped_);
    }

    bool worked = false;
    size_t bytes = 0;
    for (DeviceQueue* queue : queues_) {
        worked |= queue->end_turn();
        const size_t moved = queue->take_bytes_moved();
        if (was_helped_ && moved > 0) ++queue->counters()[transport::Counter::dma_helper_bursts];
        bytes += moved;
    }
    if (worked) policy_.note_work(now, Clock::now(), bytes);
    return worked;
}

void Worker::move_frames_alone() {
    for (DeviceQueue* queue : queues_) {
        queue->read_port();
        queue->receive();
        queue->complete();
        queue->build_frames(DeviceQueue::kBurst);
        queue->complete();
        queue->send_frames();
        queue->write_port();
    }
    gathered_here_ = true;
}

// One core gathers the payloads of the outgoing burst while the other scatters the incoming one.
// Moving a payload between two cores' caches costs as much as copying it. So the core that has
// gathered a burst also scatters it, if it comes back through the built-in switch, and the two
// cores swap jobs at each turn. Returns whether there was a job for the helper.
bool Worker::move_frames_with_helper() {
    const dma::Helper::Job check_icrcs = [this] { for_each_queue(&DeviceQueue::check_icrcs); };
    const dma::Helper::Job scatter = [this] { for_each_queue(&DeviceQueue::scatter); };
    const dma::Helper::Job gather = [this] { for_each_queue(&DeviceQueue::gather_on_helper); };
    // A driver's work is as slow as a copy, so it is done while the helper is busy.
    const auto use_external_ports = [](DeviceQueue& queue) {
        if (queue.port_is_internal()) return;
        queue.write_port();
        queue.read_port();
    };

    size_t bytes_in = 0;
    for (DeviceQueue* queue : queues_) {
        if (queue->port_is_internal()) queue->read_port();
        if (!queue->port_is_internal() || !gathered_here_) bytes_in += queue->bytes_arrived();
    }
    const bool helper_scatters = bytes_in >= WorkerPolicy::kLeastForHelper;
    if (helper_scatters) {
        for_each_queue(&DeviceQueue::choose_frames_to_check);
        start_helper_job(check_icrcs);
    }

    size_t bytes_out = 0;
    for (DeviceQueue* queue : queues_) {
        // The last turn's burst is still waiting, to be received or to be written to the port.
        queue->build_frames(transport::BuiltFrames::kCapacity);
        bytes_out += queue->bytes_to_gather();
    }

    const bool helper_gathers = !helper_scatters && bytes_out >= WorkerPolicy::kLeastForHelper;
    gathered_here_ = !helper_gathers;
    if (helper_scatters) {
        for_each_queue(&DeviceQueue::receive);
        await_helper();
        start_helper_job(scatter);
        for_each_queue(&DeviceQueue::gather);
        for_each_queue(use_external_ports);
    } else {
        if (helper_gathers) start_helper_job(gather);
        for_each_queue(use_external_ports);
        for_each_queue(&DeviceQueue::receive);
        scatter();
    }
    await_helper();

    for (DeviceQueue* queue : queues_) {
        queue->complete();
        queue->send_frames();
        if (queue->port_is_internal()) queue->write_port();
    }
    return helper_scatters || helper_gathers;
}

void Worker::start_helper_job(const dma::Helper::Job& job) {
    helper_is_busy_ = true;
    helper_->start(job);
}

void Worker::finish_helper_job() {
    helper_is_busy_ = false;
    if (helper_->finish()) {
        was_helped_ = true;
    } else {
        // The worker has taken the job back, so the payloads are in its own cache.
        gathered_here_ = true;
    }
}

}  // namespace uroce::worker
