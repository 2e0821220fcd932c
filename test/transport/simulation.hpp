#pragma once

#include <cstdint>

namespace uroce::test {

// What simulations have been through, so that a test can tell that they were hard enough.
struct Coverage {
    uint64_t operations = 0;
    uint64_t bytes = 0;
    uint64_t retransmissions = 0;
    uint64_t timeouts = 0;
    uint64_t sequence_naks = 0;
    uint64_t implied_naks = 0;
    uint64_t rnr_naks = 0;
    uint64_t duplicates = 0;
    uint64_t cnps = 0;
    uint64_t overlapped_turns = 0;
    uint64_t dependent_requests = 0;
    uint64_t atomic_writes = 0;
    uint64_t flushes = 0;
    uint64_t pieces_copied_at_post = 0;
    // Requesters that lost more answers in a row than they have retries, and still finished.
    uint64_t long_outages_survived = 0;
    uint64_t retries_exceeded = 0;
    // Requests that failed at the requester, of which the responder had executed all, or a part.
    uint64_t failed_yet_executed = 0;
    uint64_t failed_halfway = 0;
};

// Runs random RC operations in both directions over a bad network, all chosen by `seed`. Throws at
// the first departure from the model: right bytes, once, in order, up to a RETRY_EXC that the
// losses explain.
void simulate(uint64_t seed, Coverage& coverage);

}  // namespace uroce::test
