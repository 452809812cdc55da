// The kernel's share of a session: a loop that makes a sandbox like the daemon's, runs `bash -c true` in it and
// ends it, with no daemon. Each byte on standard input asks for one cycle, and gets one back.
//
// usage: floor WORKSPACE HOME [PART]...
// Each PART is left out: covers, scratch, home, seccomp, locale. The part `network` is added.
#define _GNU_SOURCE
#include <dirent.h>
#include <err.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(call) ((call) < 0 ? err(1, "%s", #call) : (void)0)
// As many as the daemon's filter denies. These numbers belong to no system call.
#define DENIED 43
#define FIRST_DENIED 600

static char **arguments;

static int named(const char *part) {
    for (char **word = arguments + 3; *word; word++)
        if (!strcmp(*word, part)) return 1;
    return 0;
}

static void tmpfs(const char *path) {
    mkdir(path, 0755);
    MUST(mount("tmpfs", path, "tmpfs", MS_NOSUID | MS_NODEV, ""));
}

static void overlay(const char *path, const char *layer) {
    char options[8192];
    tmpfs(layer);
    MUST(chdir(layer));
    MUST(mkdir("upper", 0755));
    MUST(mkdir("work", 0755));
    snprintf(options, sizeof options, "lowerdir=%s,upperdir=upper,workdir=work,volatile", path);
    MUST(mount("overlay", path, "overlay", 0, options));
}

static void cover_proc(void) {
    MUST(chdir("/proc"));
    DIR *entries = opendir(".");
    for (struct dirent *entry; (entry = readdir(entries));)
        if (entry->d_name[0] != '.' && entry->d_type != DT_LNK)
            MUST(mount(entry->d_name, entry->d_name, NULL, MS_BIND, NULL));
}

static void load_filter(void) {
    struct sock_filter steps[DENIED + 4] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, FIRST_DENIED, 0, DENIED),
    };
    for (int index = 0; index < DENIED; index++)
        steps[index + 2] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, FIRST_DENIED + index, DENIED - index, 0);
    steps[DENIED + 2] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    steps[DENIED + 3] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | 1);
    MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){DENIED + 4, steps}));
}

static int be_init(void) {
    MUST(mount("proc", "/proc", "proc", 0, ""));
    if (!named("covers")) cover_proc();
    tmpfs("/run");
    if (!named("scratch")) {
        const char *paths[] = {"/run/tmp", "/run/var-tmp", "/dev/shm", "/run/in", "/run/out", "/run/mask", NULL};
        for (const char **path = paths; *path; path++) tmpfs(*path);
    }
    if (!named("home")) overlay(arguments[2], "/run/home");
    MUST(mount("devpts", "/dev/pts", "devpts", 0, ""));
    overlay(arguments[1], "/run/workspace");
    MUST(chdir(arguments[1]));
    char *environment[] = {named("locale") ? NULL : "LANG=C.UTF-8", NULL};
    if (!vfork()) {
        if (!named("seccomp")) load_filter();
        execle("/bin/bash", "bash", "-c", "true", NULL, environment);
        _exit(1);
    }
    int status;
    return wait(&status) < 0 || status;
}

int main(int count, char **words) {
    if (count < 3) errx(2, "usage: floor WORKSPACE HOME [PART]...");
    arguments = words;
    MUST(unshare(CLONE_NEWNS));
    MUST(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
    long namespaces = CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWUTS | (named("network") ? CLONE_NEWNET : 0);
    for (char byte; read(0, &byte, 1) == 1; MUST(write(1, &byte, 1))) {
        long child = syscall(SYS_clone, namespaces | SIGCHLD, 0, 0, 0, 0);
        MUST(child);
        if (!child) _exit(be_init());
        int status;
        if (wait(&status) < 0 || status) errx(1, "a cycle failed");
    }
}
