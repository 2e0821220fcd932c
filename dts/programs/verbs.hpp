// What test programs need beyond client/verbs.hpp. Every failure throws.
#pragma once

#include <sched.h>

#include <chrono>

#include "base/time.hpp"
#include "client/verbs.hpp"

namespace verbs {

// Connects two QPs of this process, both by the path's GID.
inline void connect_pair(ibv_qp* a, ibv_qp* b, const Path& path = {}) {
    connect(a, {query_gid(b->context, path.gid_index), b->qp_num, path.psn}, path);
    connect(b, {query_gid(a->context, path.gid_index), a->qp_num, path.psn}, path);
}

// The next completion, whatever its status.
inline ibv_wc wait_completion(ibv_cq* cq, uroce::Duration patience = std::chrono::seconds(60)) {
    const uroce::Time deadline = uroce::Clock::now() + patience;
    ibv_wc completion{};
    while (uroce::check(ibv_poll_cq(cq, 1, &completion), "poll a CQ") == 0) {
        if (uroce::Clock::now() > deadline) uroce::fail(ETIMEDOUT, "no completion came");
        sched_yield();
    }
    return completion;
}

}  // namespace verbs
