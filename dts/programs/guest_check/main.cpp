// guest-check CASE: a correct program, which must fare as it would on a ConnectX under Linux.
#include "rig.hpp"

int main(int argc, char** argv) {
    using namespace guest_check;
    cases::Table all;
    for (const auto topic :
         {lost_memory_cases, kept_memory_cases, shared_memory_cases, copy_cases, lifetime_cases,
          process_life_cases, polling_cases, cost_cases, stopped_thread_cases})
        all.merge(topic());
    return cases::run(all, argc, argv);
}
