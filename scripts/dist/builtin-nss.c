// Linked into the static binaries. Even a static glibc loads the modules that /etc/nsswitch.conf
// names. They belong to another image's C library, and crash this one. So use only those built in.
#include <nss.h>

__attribute__((constructor)) static void use_builtin_name_services(void) {
    __nss_configure_lookup("passwd", "files");
    __nss_configure_lookup("group", "files");
    __nss_configure_lookup("initgroups", "files");
    __nss_configure_lookup("hosts", "files dns");
}
