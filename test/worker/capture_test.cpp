// What a capture shows, and what a slow or failing reader does to it.
#include <csignal>

#include "base/pipe.hpp"
#include "running_nic.hpp"

namespace uroce::worker {
namespace {

using enum Capture::Direction;

struct Record {
    uint32_t device = 0;
    Capture::Direction direction{};
    Frame frame;
    std::string comment;
    uint64_t lost_before = 0;

    bool operator==(const Record&) const = default;
};
using Records = std::vector<Record>;

// The body of pcapng's enhanced packet block.
Record parse_packet_block(const uint8_t* body) {
    const auto padded = [](size_t size) { return (size + 3) & ~size_t{3}; };
    const auto [device, high, low, size, original] = wire::load_raw<std::array<uint32_t, 5>>(body);
    Record record{.device = device, .frame = Frame(body + 20, body + 20 + size)};
    for (const uint8_t* option = body + 20 + padded(size);;) {
        const auto [code, length] = wire::load_raw<std::array<uint16_t, 2>>(option);
        const uint8_t* value = option + 4;
        if (code == 0) return record;
        if (code == 1) record.comment.assign(value, value + length);
        if (code == 2) record.direction = Capture::Direction(wire::load_raw<uint32_t>(value) & 3);
        if (code == 4) record.lost_before = wire::load_raw<uint64_t>(value);
        option = value + padded(length);
    }
}

class Reader {
public:
    explicit Reader(Capture& capture, std::optional<unsigned> only = {})
        : capture_(capture),
          id(capture.start(std::move(pipe_.writer), {"first", "second"}, only,
                           [this](int code) { error = code; })) {
        std::signal(SIGPIPE, SIG_IGN);  // as the daemon does
    }

    // All that has been recorded since the last time.
    Records take() {
        Frame bytes, piece(1 << 16);
        for (ssize_t size = 0;
             capture_.flush(), (size = ::read(pipe_.reader.get(), piece.data(), piece.size())) > 0;)
            bytes.insert(bytes.end(), piece.data(), piece.data() + size);
        Records records;
        for (size_t at = 0; at < bytes.size();) {
            const auto [type, size] = wire::load_raw<std::array<uint32_t, 2>>(&bytes[at]);
            REQUIRE(wire::load_raw<uint32_t>(&bytes.at(at + size - 4)) == size);
            if (type == 6) records.push_back(parse_packet_block(&bytes[at + 8]));
            at += size;
        }
        return records;
    }
    void hang_up() { pipe_.reader = {}; }

private:
    Capture& capture_;
    Pipe pipe_ = Pipe::for_bytes(O_NONBLOCK);

public:
    const Capture::Id id;
    int error = 0;
};

TEST_CASE_METHOD(RunningNic, "a capture shows each frame once, with what became of it") {
    const uint32_t qpn = add_qp(GENERATE(0, 1)).number;
    Reader reader(capture);
    // Returns the comment on the frame, and checks that its answers follow.
    const auto comment_on = [&](const Frame& frame, size_t answers) {
        port.inject({frame});
        Records records, expected;
        for (Frame& answer : await_sent(answers))
            expected.push_back({0, Capture::Direction::outbound, std::move(answer)});
        await_sleep();
        REQUIRE(eventually([&] { return !(records = reader.take()).empty(); }));
        const std::string comment = records[0].comment;
        expected.insert(expected.begin(), {0, Capture::Direction::inbound, frame, comment});
        CHECK(records == expected);
        return records[0].comment;
    };
    CHECK(comment_on(write(qpn, 0), 1).empty());
    CHECK(comment_on(write(qpn, 5), 1) == fmt::format("dropped by QP {}: out_of_sequence", qpn));
    CHECK_THAT(comment_on(write(qpn + 1, 0), 0), Catch::Matchers::EndsWith("no such QP"));
    faults.add(fault::parse_rule("delay,opcode=write"));
    CHECK(comment_on(write(qpn, 1), 1) == "fault: delay,opcode=write");
}

TEST_CASE("each reader gets the devices that it asked for, until it is stopped") {
    Capture capture;
    Reader all(capture), second(capture, 1);
    capture.record(0, outbound, Frame{1}, "odd");
    capture.record_from_switch(1, Frame{1});
    capture.stop(all.id);
    capture.record(1, outbound, Frame{2}, "");
    CHECK(all.take() == Records{{0, outbound, {1}, "odd"}});
    CHECK(second.take() == Records{{1, inbound, {1}}, {1, outbound, {2}}});

    CHECK(capture.is_on());
    capture.stop(second.id);
    CHECK_FALSE(capture.flush());
    CHECK_FALSE(capture.is_on());
}

TEST_CASE("a reader that falls behind loses frames, and is told how many") {
    constexpr size_t kFrames = 300;
    Capture capture;
    Reader reader(capture);
    const Frame large(60'000);
    for (size_t i = 0; i < kFrames; ++i) {
        capture.record(0, inbound, large, "");
        capture.flush();
    }
    const uint64_t lost = capture.lost();
    CHECK(lost > 0);
    CHECK(reader.take().size() == kFrames - lost);
    capture.record(0, inbound, Frame{1}, "");
    CHECK(reader.take() == Records{{0, inbound, {1}, "", lost}});
}

TEST_CASE("a full disk fails a capture, but a reader that leaves does not") {
    Capture capture;
    Reader reader(capture);
    reader.hang_up();
    int error = 0;
    capture.start(Fd(::open("/dev/full", O_WRONLY)), {}, {}, [&](int code) { error = code; });
    CHECK_FALSE(capture.flush());
    CHECK(error == ENOSPC);
    CHECK(reader.error == 0);
}

}  // namespace
}  // namespace uroce::worker
