// deny-calls [--process-vm] [--userfaultfd] [--procmap-query] [--populate] PROGRAM [ARG]...: runs a
// program as a strict container or an old kernel would, where these calls fail.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <map>
#include <string_view>
#include <vector>

int main(int /*argc*/, char** argv) {
    const auto deny = [](unsigned field, unsigned value) -> std::vector<sock_filter> {
        return {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, field),
                BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1),
                BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)};
    };
    constexpr unsigned kCall = offsetof(seccomp_data, nr);
    constexpr unsigned kProcmapQuery = 0xc0686611;
    const auto deny_with = [&](unsigned call, unsigned argument, unsigned value) {
        std::vector<sock_filter> rule =
            deny(offsetof(seccomp_data, args) + argument * sizeof(__u64), value);
        rule.insert(rule.begin(), {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, kCall),
                                   BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3)});
        return rule;
    };
    const std::map<std::string_view, std::vector<std::vector<sock_filter>>> options{
        {"--process-vm", {deny(kCall, SYS_process_vm_readv), deny(kCall, SYS_process_vm_writev)}},
        {"--userfaultfd", {deny(kCall, SYS_userfaultfd)}},
        {"--procmap-query", {deny_with(SYS_ioctl, 1, kProcmapQuery)}},
        {"--populate",
         {deny_with(SYS_madvise, 2, MADV_POPULATE_READ),
          deny_with(SYS_madvise, 2, MADV_POPULATE_WRITE)}},
    };
    std::vector<sock_filter> rules;
    for (++argv; *argv && options.contains(*argv); ++argv)
        for (const std::vector<sock_filter>& rule : options.at(*argv))
            rules.insert(rules.end(), rule.begin(), rule.end());
    rules.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));

    const sock_fprog filter{static_cast<unsigned short>(rules.size()), rules.data()};
    errno = EINVAL;
    if (*argv && ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
        ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0)
        ::execvp(*argv, argv);
    std::perror("deny-calls");
    return 1;
}
