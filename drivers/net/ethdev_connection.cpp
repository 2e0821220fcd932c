#include "net/ethdev_connection.hpp"

#include <rte_ethdev.h>
#include <rte_log.h>

namespace uroce::net {
namespace {

using namespace std::chrono_literals;

constexpr Duration kRetryInterval = 100ms;
constexpr Duration kHandshakeTime = 3s;

}  // namespace

void EthdevConnection::maintain(bool link_up) {
    const Time now = Clock::now();
    if (link_up) next_attempt_ = now;
    if (link_up || now < next_attempt_) return;

    const std::scoped_lock lock(restarting_);
    if (started_) rte_eth_dev_stop(port_);
    started_ = rte_eth_dev_start(port_) == 0;
    next_attempt_ = now + (started_ ? kHandshakeTime : kRetryInterval);
    // The driver has said once that the server is absent.
    if (!started_) rte_log_set_level_pattern("pmd.net.memif", RTE_LOG_CRIT);
}

}  // namespace uroce::net
