// The little of the kernel that the probe uses. Structs list only the fields that it reads: the
// loader looks up their real offsets in the running kernel's BTF.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))

enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_PERCPU_ARRAY = 6, MAP_RINGBUF = 27 };
enum { AF_INET = 2, AF_INET6 = 10, IPPROTO_TCP = 6, TCP_SYN_SENT = 2, PATH_MAX = 4096 };

// The loader reads a map's definition from the types of these members.
#define MAP(name, kind, entries, key_type, value_type) \
    struct {                                           \
        int (*type)[kind];                             \
        int (*max_entries)[entries];                   \
        key_type *key;                                 \
        value_type *value;                             \
    } name SECTION(".maps")

// Helpers are called by number.
static void *(*const map_lookup_elem)(void *map, const void *key) = (void *)1;
static long (*const map_update_elem)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*const map_delete_elem)(void *map, const void *key) = (void *)3;
static long (*const get_current_comm)(void *to, u32 size) = (void *)16;
static struct task_struct *(*const get_current_task)(void) = (void *)35;
static u64 (*const get_current_cgroup_id)(void) = (void *)80;
static long (*const probe_read_kernel)(void *to, u32 size, const void *from) = (void *)113;
static long (*const probe_read_kernel_str)(void *to, u32 size, const void *from) = (void *)115;
static u64 (*const get_current_ancestor_cgroup_id)(int level) = (void *)123;
static u64 (*const ktime_get_boot_ns)(void) = (void *)125;
static long (*const ringbuf_output)(void *ring, const void *data, u64 size, u64 flags) = (void *)130;

// The value of a place in kernel memory, or zero if it cannot be read.
#define READ_AS(type, place)                                \
    ({                                                      \
        type value_;                                        \
        probe_read_kernel(&value_, sizeof value_, &(place)); \
        value_;                                             \
    })
#define READ(place) READ_AS(__typeof__(place), place)
#define HAS_FIELD(place) __builtin_preserve_field_info(place, 2)

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct cgroup {
    int level;
    u64 ancestor_ids[1];
};

struct css_set {
    struct cgroup *dfl_cgrp;
};

struct pid_namespace {
    struct task_struct *child_reaper;
};

struct upid {
    int nr;
    struct pid_namespace *ns;
};

struct pid {
    unsigned int level;
    struct upid numbers[1];
};

struct id {
    u32 val;
};

struct cred {
    struct id uid, gid, euid, egid;
    // Eight bytes in every version, under changing names.
    struct {
        u64 val;
    } cap_effective;
};

struct task_struct {
    struct task_struct *real_parent, *group_leader;
    struct pid *thread_pid;
    struct cred *real_cred;
    struct css_set *cgroups;
};

struct linux_binprm {
    char *filename;
};

struct in6_addr {
    u8 bytes[16];
};

struct sock_common {
    u32 skc_daddr;
    u16 skc_dport, skc_family;
    struct in6_addr skc_v6_daddr;
};

struct sock {
    struct sock_common __sk_common;
    u16 sk_protocol;
};

#pragma clang attribute pop
