// The extension headers' layout, stated once for both the parser and the builder.
#pragma once

#include "wire/packet.hpp"

namespace uroce::wire {

// Walks the fields that the opcode carries, in wire order. `codec` reads or writes each one.
template <class Codec, class Fields>
void visit_extensions(Codec codec, const OpcodeInfo& info, Fields& headers) {
    if (info.extension_size == 0) return;
    uint8_t reserved = 0;
    if (info.has(kXrceth)) codec.byte_and_24(reserved, headers.srq_number);
    if (info.has(kDeth)) {
        codec.field(headers.qkey);
        codec.byte_and_24(reserved, headers.source_qp);
    }
    if (info.has(kFeth)) codec.field(headers.feth);
    if (info.has(kReth) || info.has(kAtomicEth)) {
        codec.field(headers.address);
        codec.field(headers.rkey);
    }
    if (info.has(kReth)) codec.field(headers.length);
    if (info.has(kAtomicEth)) {
        codec.field(headers.swap_or_add);
        codec.field(headers.compare);
    }
    if (info.has(kAeth)) codec.byte_and_24(headers.syndrome, headers.msn);
    if (info.has(kAtomicAckEth)) codec.field(headers.original);
    if (info.has(kImmediate)) codec.opaque(headers.immediate);
    if (info.has(kIeth)) codec.field(headers.rkey);
}

}  // namespace uroce::wire
