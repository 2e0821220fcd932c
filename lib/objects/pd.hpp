// A protection domain.
#pragma once

#include "objects/context.hpp"
#include "transport/keys.hpp"

namespace uroce::objects {

class Pd : public Object {
public:
    static constexpr Kind kKind = Kind::pd;
    explicit Pd(Context& /*context*/) : Object(kKind), id{++last_id_} {}

    const transport::PdId id;

private:
    static inline uint64_t last_id_ = 0;
};

}  // namespace uroce::objects
