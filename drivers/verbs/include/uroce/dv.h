/* SPDX-License-Identifier: BSD-3-Clause
 *
 * Direct verbs for uroce: the Ethernet addressing that standard verbs have no field for.
 *
 * There is no library to link, so a program that uses this also runs on other devices. It must
 * check urocedv_is_supported before it calls the rest.
 */
#ifndef UROCE_DV_H
#define UROCE_DV_H

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*) */

#define UROCEDV_NO_VLAN 0xffff

enum urocedv_network_type {
    UROCEDV_NETWORK_GRH = 0, /* RoCE v1 */
    UROCEDV_NETWORK_IPV6 = 1,
    UROCEDV_NETWORK_IPV4 = 2,
};

/* How a received message arrived. Valid for successful receive completions. */
struct urocedv_wc_info {
    uint8_t smac[6];
    uint16_t vlan_id;
    uint8_t priority;
    uint8_t network_type;
    uint8_t gid_index;
};

struct urocedv_gid_info {
    uint8_t smac[6];
    uint16_t vlan_id;
};

struct urocedv_ops {
    int (*poll_cq)(struct ibv_cq*, int, struct ibv_wc*, struct urocedv_wc_info*);
    void (*wc_read_info)(struct ibv_cq_ex*, struct urocedv_wc_info*);
    int (*query_gid)(struct ibv_context*, uint32_t, struct urocedv_gid_info*);
    void (*query_ah)(struct ibv_ah*, struct ibv_ah_attr*);
};

static inline const struct urocedv_ops* urocedv_find_ops(void) {
    static const struct urocedv_ops* found;
    const struct urocedv_ops* ops = __atomic_load_n(&found, __ATOMIC_RELAXED);
    if (!ops) {
        void* verbs = dlopen("libibverbs.so.1", RTLD_LAZY);
        ops = verbs ? (const struct urocedv_ops*)dlsym(verbs, "urocedv_ops_1") : NULL;
        __atomic_store_n(&found, ops, __ATOMIC_RELAXED);
    }
    return ops;
}

/* Under `uroce run` every device that a program sees is uroce's. */
static inline int urocedv_is_supported(struct ibv_device* device) {
    return device && urocedv_find_ops();
}

/* As ibv_poll_cq, and also fills info[i] for each wc[i]. */
static inline int urocedv_poll_cq(struct ibv_cq* cq, int num_entries, struct ibv_wc* wc,
                                  struct urocedv_wc_info* info) {
    return urocedv_find_ops()->poll_cq(cq, num_entries, wc, info);
}

/* For the current completion, between ibv_start_poll and ibv_end_poll. */
static inline void urocedv_wc_read_info(struct ibv_cq_ex* cq, struct urocedv_wc_info* info) {
    urocedv_find_ops()->wc_read_info(cq, info);
}

/* Returns 0, EINVAL past the table's end, or ENODATA for an empty entry. */
static inline int urocedv_query_gid(struct ibv_context* context, uint32_t index,
                                    struct urocedv_gid_info* info) {
    return urocedv_find_ops()->query_gid(context, index, info);
}

/* Gives back what the handle was created with. */
static inline void urocedv_query_ah(struct ibv_ah* ah, struct ibv_ah_attr* attr) {
    urocedv_find_ops()->query_ah(ah, attr);
}

/* NOLINTEND(modernize-*) */

#ifdef __cplusplus
}
#endif

#endif
