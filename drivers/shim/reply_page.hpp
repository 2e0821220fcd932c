#pragma once

#include "abi/commands.hpp"
#include "abi/socket.hpp"
#include "base/mapping.hpp"

namespace uroce::shim {

// Empty if there is no room for one, since commands also work without.
inline Mapping open_reply_page(int socket) try {
    std::vector<Fd> files;
    abi::call(socket, abi::OpenReplyPage{}, {}, &files);
    return {files.at(0).get(), sizeof(abi::ReplyPage)};
} catch (const Error&) {
    return {};
}

inline abi::ReplyPage* page_in(const Mapping& mapping) {
    return reinterpret_cast<abi::ReplyPage*>(mapping.data());
}

}  // namespace uroce::shim
