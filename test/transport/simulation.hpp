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
    uint64_t shipments = 0;
    uint64_t dependent_requests = 0;
    uint64_t pieces_copied_at_post = 0;
};

// Runs random RC operations in both directions over a bad network, all chosen by `seed`. Throws at
// the first departure from the model: right bytes, once, in order.
void simulate(uint64_t seed, Coverage& coverage);

}  // namespace uroce::test
