// verbs-features CASE: checks one optional part of verbs, between QPs of one process.
#include "fixture.hpp"

int main(int argc, char** argv) {
    cases::Table all = features::memory_cases();
    all.merge(features::posting_cases());
    all.merge(features::queue_cases());
    all.merge(features::device_cases());
    return cases::run(all, argc, argv);
}
