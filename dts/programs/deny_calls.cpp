// deny-calls [--process-vm] [--userfaultfd] PROGRAM [ARG]...: runs a program as a strict container
// would, where these system calls fail.
#include <linux/filter.h>
#include <linux/seccomp.h>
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
    const std::map<std::string_view, std::vector<unsigned>> options{
        {"--process-vm", {SYS_process_vm_readv, SYS_process_vm_writev}},
        {"--userfaultfd", {SYS_userfaultfd}},
    };
    std::vector<sock_filter> rules{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
    for (++argv; *argv && options.contains(*argv); ++argv) {
        for (const unsigned call : options.at(*argv)) {
            rules.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
            rules.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM));
        }
    }
    rules.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));

    const sock_fprog filter{static_cast<unsigned short>(rules.size()), rules.data()};
    errno = EINVAL;
    if (*argv && ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
        ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0)
        ::execvp(*argv, argv);
    std::perror("deny-calls");
    return 1;
}
