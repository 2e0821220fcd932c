/* Lists each GID with its VLAN and source MAC, which standard verbs don't show.
 *
 *     cc gids.c -o gids $(pkg-config --cflags --libs uroce)
 *     uroce run -- ./gids
 */
#include <arpa/inet.h>
#include <stdio.h>
#include <uroce/dv.h>

static void print_gids(struct ibv_context* context) {
    struct ibv_port_attr port;
    if (ibv_query_port(context, 1, &port) != 0) return;
    for (int index = 0; index < port.gid_tbl_len; ++index) {
        union ibv_gid gid;
        struct urocedv_gid_info info;
        if (urocedv_query_gid(context, index, &info) != 0) continue; /* an empty entry */
        if (ibv_query_gid(context, 1, index, &gid) != 0) continue;

        char address[INET6_ADDRSTRLEN];
        const uint8_t* mac = info.smac;
        printf("%s GID %d: %s from %02x:%02x:%02x:%02x:%02x:%02x",
               ibv_get_device_name(context->device), index,
               inet_ntop(AF_INET6, gid.raw, address, sizeof address), mac[0], mac[1], mac[2],
               mac[3], mac[4], mac[5]);
        if (info.vlan_id != UROCEDV_NO_VLAN) printf(" on VLAN %d", info.vlan_id);
        printf("\n");
    }
}

int main(void) {
    struct ibv_device** devices = ibv_get_device_list(NULL);
    if (!devices || !urocedv_is_supported(devices[0])) {
        fprintf(stderr, "There is no uroce device. Start this with `uroce run --`.\n");
        return 1;
    }
    for (struct ibv_device** device = devices; *device; ++device) {
        struct ibv_context* context = ibv_open_device(*device);
        if (!context) {
            perror("ibv_open_device");
            return 1;
        }
        print_gids(context);
        ibv_close_device(context);
    }
    ibv_free_device_list(devices);
    return 0;
}
