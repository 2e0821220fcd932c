#pragma once

#include "base/fd.hpp"

namespace uroce::net {

// Lets through only what the pcap-filter(7) expression matches in an Ethernet frame.
void attach_filter(const Fd& socket, const char* expression);

// While the socket is open, the kernel drops RoCE v2 datagrams of this address family without
// queueing them, where it would answer "port unreachable". It is closed if there is no need.
Fd silence_roce_port(int family);

}  // namespace uroce::net
