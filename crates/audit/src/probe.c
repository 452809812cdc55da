// The audit's kernel side. It uses raw tracepoints only, which need neither tracefs nor kprobes.
// record.rs reads the records that it writes.

#include "kernel.h"

// The kernel lets only programs that declare a GPL-compatible licence read its memory.
char LICENSE[] SECTION("license") = "Dual MIT/GPL";

enum { EXEC, CONNECT, PRIVILEGE };
enum { LOST_EVENTS, UNWATCHED_THREADS };

// Where the daemon is.
struct scope {
    u32 cgroup_level, pid_level;
    u64 cgroup_id, pid_namespace;
};

struct session_id {
    char text[36];
};

struct header {
    u64 boot_ns;
    u32 kind, pid;
    char comm[16];
    struct session_id session;
    u32 ppid;
};

struct exec_record {
    struct header header;
    char filename[PATH_MAX];
};

struct connect_record {
    struct header header;
    // An IPv4 address is mapped into IPv6. Both fields are in network order.
    u8 address[16];
    u16 port;
};

struct ids {
    u32 uid, gid, euid, egid;
};

struct privilege_record {
    struct header header;
    struct ids old, new;
    u64 capabilities_added;
};

struct credentials {
    u64 address, capabilities;
    struct ids ids;
};

struct {
    int (*type)[MAP_RINGBUF];
    int (*max_entries)[1 << 20];
} records SECTION(".maps");
MAP(scope, MAP_ARRAY, 1, u32, struct scope);
MAP(losses, MAP_ARRAY, 2, u32, u64);
// Too large for the stack.
MAP(exec_scratch, MAP_PERCPU_ARRAY, 1, u32, struct exec_record);
// The loader sizes these two. Sessions go by the pid of their init, threads by their address.
MAP(sessions, MAP_HASH, 1, u32, struct session_id);
MAP(threads, MAP_HASH, 1, u64, struct credentials);

INLINE void *element(void *array, u32 index) {
    return map_lookup_elem(array, &index);
}

INLINE void count_loss(u32 kind) {
    u64 *count = element(&losses, kind);
    if (count)
        __sync_fetch_and_add(count, 1);
}

INLINE struct cgroup *current_cgroup(void) {
    struct task_struct *task = get_current_task();
    struct css_set *set = READ(task->cgroups);
    return READ(set->dfl_cgrp);
}

INLINE u64 ancestor_cgroup_id(u32 level) {
    struct cgroup *cgroup = 0;
    // The helper came in Linux 5.14, and the field went in 6.1.
    if (!HAS_FIELD(cgroup->ancestor_ids))
        return get_current_ancestor_cgroup_id(level);
    cgroup = current_cgroup();
    u64 *ids = cgroup->ancestor_ids;
    return (u32)READ(cgroup->level) < level ? 0 : READ(ids[level]);
}

// The scope, if the current task is in the daemon's cgroup or below it.
INLINE struct scope *enclosing_scope(void) {
    struct scope *daemon = element(&scope, 0);
    return daemon && ancestor_cgroup_id(daemon->cgroup_level) == daemon->cgroup_id ? daemon : 0;
}

INLINE struct pid *process_of(struct task_struct *task) {
    struct task_struct *leader = READ(task->group_leader);
    return READ(leader->thread_pid);
}

// A process's number in the pid namespace at depth `level`, if it lives that deep.
INLINE struct upid *number_at(struct pid *process, u32 level) {
    if (READ(process->level) < level)
        return 0;
    return (void *)process->numbers + level * sizeof(struct upid);
}

// The pid that the daemon knows a task by, or zero if it cannot see the task.
INLINE u32 visible_pid(struct scope *daemon, struct task_struct *task) {
    struct upid *number = number_at(process_of(task), daemon->pid_level);
    return number && (u64)READ(number->ns) == daemon->pid_namespace ? READ(number->nr) : 0;
}

// A session is a pid namespace right below the daemon's. Those nested deeper still belong to it.
INLINE struct session_id *session_of(struct scope *daemon, struct task_struct *task) {
    struct upid *number = number_at(process_of(task), daemon->pid_level + 1);
    if (!number)
        return 0;
    struct pid_namespace *namespace = READ(number->ns);
    u32 init = visible_pid(daemon, READ(namespace->child_reaper));
    return map_lookup_elem(&sessions, &init);
}

// Fills in the header of a record about the current task, and sends the record.
INLINE void submit(struct scope *daemon, u32 kind, struct header *header, u64 size) {
    struct task_struct *task = get_current_task();
    *header = (struct header){.boot_ns = ktime_get_boot_ns(), .kind = kind};
    header->pid = visible_pid(daemon, task);
    if (!header->pid)
        return;
    header->ppid = visible_pid(daemon, READ(task->real_parent));
    get_current_comm(header->comm, sizeof header->comm);
    struct session_id *session = session_of(daemon, task);
    if (session)
        probe_read_kernel(&header->session, sizeof *session, session);
    if (ringbuf_output(&records, header, size, 0))
        count_loss(LOST_EVENTS);
}

// Never attached: the daemon runs it once, on its own thread. That finds its cgroup even where
// cgroup2 is not mounted, or a cgroup namespace hides the depth.
SECTION("raw_tracepoint/locate") int locate(void) {
    struct scope *daemon = element(&scope, 0);
    if (!daemon)
        return 0;
    struct cgroup *cgroup = current_cgroup();
    struct pid *process = process_of(get_current_task());
    daemon->cgroup_id = get_current_cgroup_id();
    daemon->cgroup_level = READ(cgroup->level);
    daemon->pid_level = READ(process->level);
    struct upid *number = number_at(process, daemon->pid_level);
    daemon->pid_namespace = (u64)READ(number->ns);
    return daemon->cgroup_level;
}

// From here on, a program has the name of its tracepoint.

SECTION("raw_tracepoint/sched_process_exec") int sched_process_exec(u64 *arguments) {
    struct linux_binprm *program = (void *)arguments[2];
    struct scope *daemon = enclosing_scope();
    struct exec_record *record = element(&exec_scratch, 0);
    if (!daemon || !record)
        return 0;
    u64 length = probe_read_kernel_str(record->filename, PATH_MAX, READ(program->filename));
    if (length > PATH_MAX)
        length = 0;
    submit(daemon, EXEC, &record->header, sizeof record->header + length);
    return 0;
}

SECTION("raw_tracepoint/inet_sock_set_state") int inet_sock_set_state(u64 *arguments) {
    struct sock *socket = (void *)arguments[0];
    // Unlike most changes of state, this one is made by the task that owns the socket.
    if ((int)arguments[2] != TCP_SYN_SENT)
        return 0;
    struct scope *daemon = enclosing_scope();
    if (!daemon || READ(socket->sk_protocol) != IPPROTO_TCP)
        return 0;
    struct sock_common *common = &socket->__sk_common;
    struct connect_record record;
    __builtin_memset(&record, 0, sizeof record);
    record.port = READ(common->skc_dport);
    if (HAS_FIELD(common->skc_v6_daddr) && READ(common->skc_family) == AF_INET6) {
        probe_read_kernel(record.address, 16, &common->skc_v6_daddr);
    } else {
        record.address[10] = record.address[11] = 0xff;
        probe_read_kernel(&record.address[12], 4, &common->skc_daddr);
    }
    submit(daemon, CONNECT, &record.header, sizeof record);
    return 0;
}

// No tracepoint marks a change of credentials. So each thread's are remembered, and compared after
// every system call. That takes no list of calls, and so misses none on any ABI.

INLINE struct credentials read_credentials(struct cred *cred) {
    return (struct credentials){
        .address = (u64)cred,
        .capabilities = READ_AS(u64, cred->cap_effective),
        .ids = {READ_AS(u32, cred->uid), READ_AS(u32, cred->gid), READ_AS(u32, cred->euid),
                READ_AS(u32, cred->egid)},
    };
}

INLINE long remember(u64 thread, struct cred *cred) {
    struct credentials credentials = read_credentials(cred);
    return map_update_elem(&threads, &thread, &credentials, 0);
}

// A thread starts from its parent's credentials, so that what `clone` itself grants is a change.
SECTION("raw_tracepoint/task_newtask") int task_newtask(u64 *arguments) {
    struct task_struct *parent = get_current_task();
    if (enclosing_scope() && remember(arguments[0], READ(parent->real_cred)))
        count_loss(UNWATCHED_THREADS);
    return 0;
}

SECTION("raw_tracepoint/sched_process_exit") int sched_process_exit(u64 *arguments) {
    u64 thread = arguments[0];
    map_delete_elem(&threads, &thread);
    return 0;
}

SECTION("raw_tracepoint/sys_exit") int sys_exit(void) {
    struct scope *daemon = enclosing_scope();
    if (!daemon)
        return 0;
    struct task_struct *task = get_current_task();
    struct cred *cred = READ(task->real_cred);
    u64 thread = (u64)task;
    struct credentials *old = map_lookup_elem(&threads, &thread);
    if (!old) {
        // It is older than the audit, or was moved into the cgroup.
        remember(thread, cred);
        return 0;
    }
    // The kernel never edits credentials in use: it replaces them.
    if (old->address == (u64)cred)
        return 0;
    struct credentials new = read_credentials(cred);
    struct privilege_record record = {
        .old = old->ids,
        .new = new.ids,
        .capabilities_added = new.capabilities & ~old->capabilities,
    };
    *old = new;
    if (record.capabilities_added || record.old.uid != new.ids.uid || record.old.gid != new.ids.gid ||
        record.old.euid != new.ids.euid || record.old.egid != new.ids.egid)
        submit(daemon, PRIVILEGE, &record.header, sizeof record);
    return 0;
}
