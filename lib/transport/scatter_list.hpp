#pragma once

#include <infiniband/verbs.h>

#include <algorithm>
#include <cstdint>

#include "transport/keys.hpp"
#include "transport/untrusted.hpp"

namespace uroce::transport {

// A work request's SGEs. Keys are checked at each use, so a region that has gone is never touched.
struct ScatterList {
    const uint8_t* entries = nullptr;
    uint32_t count = 0;

    ibv_sge operator[](uint32_t index) const {
        ibv_sge sge;
        copy_out(sge, entries + index * sizeof sge);
        return sge;
    }
    uint64_t size() const {
        uint64_t bytes = 0;
        for (uint32_t i = 0; i < count; ++i) bytes += (*this)[i].length;
        return bytes;
    }

    // Calls visit(translation, at, size) for each piece of `size` bytes from `offset` into the
    // list, where `at` counts from that offset.
    template <class Visit>
    ibv_wc_status walk(const KeyTable& keys, const Accessor& who, uint32_t right, uint32_t offset,
                       uint32_t size, Visit visit) const {
        uint32_t at = 0;
        for (uint32_t i = 0; i < count && at < size; ++i) {
            const ibv_sge sge = (*this)[i];
            if (offset >= sge.length) {
                offset -= sge.length;
                continue;
            }
            const uint32_t piece = std::min(sge.length - offset, size - at);
            const auto translation = keys.translate(who, sge.lkey, sge.addr + offset, piece, right);
            if (!translation) return IBV_WC_LOC_PROT_ERR;
            visit(translation, at, piece);
            at += piece;
            offset = 0;
        }
        return at == size ? IBV_WC_SUCCESS : IBV_WC_LOC_LEN_ERR;
    }
};

}  // namespace uroce::transport
