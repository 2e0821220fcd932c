#include "addressing/ping.hpp"

#include <netinet/icmp6.h>
#include <netinet/ip_icmp.h>

#include "addressing/ip.hpp"

namespace uroce::addressing {

bool receive_ping(const Link& link, const Datagram& datagram) {
    const bool ipv6 = datagram.protocol == Protocol::icmpv6;
    if (datagram.protocol == Protocol::igmp ||
        datagram.message[0] != (ipv6 ? ICMP6_ECHO_REQUEST : ICMP_ECHO))
        return false;
    const GidEntry* own = link.table.find(datagram.destination, datagram.ethernet.vlan);
    if (!own || !is_unicast(datagram.source)) return false;
    if (own->kernel_answers) return true;

    std::vector<uint8_t> reply(datagram.message.begin(), datagram.message.end());
    reply[0] = ipv6 ? ICMP6_ECHO_REPLY : ICMP_ECHOREPLY;
    send_datagram(link, {.ethernet = answer_to(datagram.ethernet, *own),
                         .source = own->address,
                         .destination = datagram.source,
                         .protocol = datagram.protocol,
                         .hop_limit = kDefaultHopLimit,
                         .traffic_class = datagram.traffic_class,
                         .message = reply});
    return true;
}

}  // namespace uroce::addressing
