// Verbs that uroce lacks. The stock library's would crash on our objects.
#include <cerrno>

// The label keeps these from clashing with the real prototypes in a unity build.
#define UROCE_LACKS(Result, name, result)                                             \
    extern "C" [[gnu::visibility("default")]] Result lacking_##name() __asm__(#name); \
    Result lacking_##name() {                                                         \
        errno = EOPNOTSUPP;                                                           \
        return result;                                                                \
    }

UROCE_LACKS(void*, ibv_import_device, nullptr)
UROCE_LACKS(void*, ibv_import_pd, nullptr)
UROCE_LACKS(void*, ibv_import_mr, nullptr)
UROCE_LACKS(void*, ibv_import_dm, nullptr)
UROCE_LACKS(void, ibv_unimport_pd, )
UROCE_LACKS(void, ibv_unimport_mr, )
UROCE_LACKS(void, ibv_unimport_dm, )
UROCE_LACKS(void*, ibv_reg_dmabuf_mr, nullptr)
UROCE_LACKS(int, ibv_query_ece, EOPNOTSUPP)
UROCE_LACKS(int, ibv_set_ece, EOPNOTSUPP)
UROCE_LACKS(int, ibv_resolve_eth_l2_from_gid, -EOPNOTSUPP)
UROCE_LACKS(int, ibv_dm_export_dmabuf_fd, -1)
UROCE_LACKS(int, ibv_query_port_speed, EOPNOTSUPP)
UROCE_LACKS(void*, ibv_alloc_dmah, nullptr)
UROCE_LACKS(int, ibv_dealloc_dmah, EOPNOTSUPP)
UROCE_LACKS(int, _ibv_query_comp_cntr_caps, EOPNOTSUPP)
UROCE_LACKS(void*, ibv_create_comp_cntr, nullptr)
UROCE_LACKS(int, ibv_destroy_comp_cntr, EOPNOTSUPP)
UROCE_LACKS(int, ibv_qp_attach_comp_cntr, EOPNOTSUPP)
UROCE_LACKS(int, ibv_read_comp_cntr, EOPNOTSUPP)
UROCE_LACKS(int, ibv_read_err_comp_cntr, EOPNOTSUPP)
UROCE_LACKS(int, ibv_set_comp_cntr, EOPNOTSUPP)
UROCE_LACKS(int, ibv_set_err_comp_cntr, EOPNOTSUPP)
UROCE_LACKS(int, ibv_inc_comp_cntr, EOPNOTSUPP)
UROCE_LACKS(int, ibv_inc_err_comp_cntr, EOPNOTSUPP)
