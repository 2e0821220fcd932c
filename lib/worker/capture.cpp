#include "worker/capture.hpp"

#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <utility>

#include "base/best_effort.hpp"

namespace uroce::worker {
namespace {

enum class BlockType : uint32_t { interface = 1, packet = 6, section = 0x0a0d0d0a };
enum class Option : uint16_t {
    end = 0,
    comment = 1,
    interface_name = 2,
    packet_flags = 2,
    packet_drop_count = 4,
    application = 4,
    time_resolution = 9,
};

// Appends one block, in this machine's byte order.
class Block {
public:
    Block(std::string& out, BlockType type) : out_(out), start_(out.size()) {
        put(type).put(uint32_t{0});
    }
    Block(const Block&) = delete;
    ~Block() {
        option(Option::end, "");
        const auto size = static_cast<uint32_t>(out_.size() - start_ + sizeof(uint32_t));
        put(size);
        std::memcpy(&out_[start_ + sizeof(BlockType)], &size, sizeof size);
    }

    template <class T>
    Block& put(const T& value) {
        out_.append(raw(value));
        return *this;
    }
    Block& padded(std::string_view bytes) {
        out_.append(bytes).append(-bytes.size() % 4, '\0');
        return *this;
    }
    Block& option(Option code, std::string_view value) {
        return put(code).put(static_cast<uint16_t>(value.size())).padded(value);
    }
    template <class T>
    static std::string_view raw(const T& value) {
        return {reinterpret_cast<const char*>(&value), sizeof value};
    }

private:
    std::string& out_;
    size_t start_;
};

}  // namespace

Capture::Id Capture::start(Fd output, const std::vector<std::string>& devices,
                           std::optional<unsigned> only, OnFailure on_failure) {
    constexpr uint32_t kByteOrderMagic = 0x1a2b3c4d;
    constexpr std::array<uint16_t, 2> kVersion{1, 0};
    constexpr std::array<uint16_t, 2> kEthernet{1, 0};
    constexpr uint8_t kNanoseconds = 9;

    const std::scoped_lock lock(lock_);
    Reader& reader =
        readers_.emplace_back(Reader{++last_id_, std::move(output), only, std::move(on_failure)});
    Block(reader.buffer, BlockType::section)
        .put(kByteOrderMagic)
        .put(kVersion)
        .put(int64_t{-1})
        .option(Option::application, "uroce " UROCE_VERSION);
    for (const std::string& name : devices)
        Block(reader.buffer, BlockType::interface)
            .put(kEthernet)
            .put(uint32_t{UINT16_MAX})
            .option(Option::interface_name, name)
            .option(Option::time_resolution, Block::raw(kNanoseconds));
    on_ = true;
    return reader.id;
}

void Capture::stop(Id id) {
    const std::scoped_lock lock(lock_);
    for (Reader& reader : readers_) reader.stopped |= reader.id == id;
}

void Capture::record(unsigned device, Direction direction, wire::Bytes frame,
                     std::string_view comment) {
    const std::scoped_lock lock(lock_);
    for (Reader& reader : readers_)
        if (reader.only.value_or(device) == device)
            append(reader, device, direction, frame, comment);
}

void Capture::record_from_switch(unsigned device, wire::Bytes frame) {
    const std::scoped_lock lock(lock_);
    for (Reader& reader : readers_)
        if (reader.only == device) append(reader, device, Direction::inbound, frame, "");
}

void Capture::append(Reader& reader, unsigned device, Direction direction, wire::Bytes frame,
                     std::string_view comment) {
    if (reader.stopped) return;
    // Room comes first, because a block cannot be left half written.
    constexpr size_t kMostOverhead = 128;
    const size_t end = reader.buffer.size() + frame.size() + comment.size() + kMostOverhead;
    if (reader.buffer.size() - reader.written > kMostBuffered ||
        !best_effort([&] { reader.buffer.reserve(end); })) {
        ++reader.lost_since_last;
        ++lost_;
        return;
    }
    const uint64_t now = std::chrono::system_clock::now().time_since_epoch().count();
    const auto size = static_cast<uint32_t>(frame.size());
    Block block(reader.buffer, BlockType::packet);
    block.put(std::array<uint32_t, 5>{device, uint32_t(now >> 32), uint32_t(now), size, size})
        .padded({reinterpret_cast<const char*>(frame.data()), frame.size()})
        .option(Option::packet_flags, Block::raw(static_cast<uint32_t>(direction)));
    if (!comment.empty()) block.option(Option::comment, comment);
    if (const uint64_t lost = std::exchange(reader.lost_since_last, 0))
        block.option(Option::packet_drop_count, Block::raw(lost));
}

bool Capture::flush() { return write_all({}); }

void Capture::drain() { write_all(std::chrono::seconds(2)); }

bool Capture::write_all(std::chrono::milliseconds timeout) {
    const std::scoped_lock lock(lock_);
    std::erase_if(readers_, [&](Reader& reader) { return !reader.write_out(timeout); });
    on_ = std::ranges::any_of(readers_, [](const Reader& reader) { return !reader.stopped; });
    return !readers_.empty();
}

// False once the reader is finished with. With no timeout, what it cannot take yet waits.
bool Capture::Reader::write_out(std::chrono::milliseconds timeout) {
    while (written < buffer.size()) {
        const ssize_t size =
            TEMP_FAILURE_RETRY(::write(output.get(), &buffer[written], buffer.size() - written));
        if (size >= 0) {
            written += size;
            continue;
        }
        const int error = errno;
        if (error == EAGAIN && timeout.count() == 0) break;
        pollfd room{output.get(), POLLOUT};
        if (error == EAGAIN && ::poll(&room, 1, static_cast<int>(timeout.count())) != 0) continue;
        if (error != EPIPE && on_failure) on_failure(error == EAGAIN ? ETIMEDOUT : error);
        return false;
    }
    if (written == buffer.size() || written > kMostBuffered)
        buffer.erase(0, std::exchange(written, 0));
    return !stopped || !buffer.empty();
}

}  // namespace uroce::worker
