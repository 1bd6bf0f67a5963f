#include "cli/launch.h"

#include <grp.h>
#include <pwd.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "base/file.h"

#define OOM_SETTING "/proc/self/oom_score_adj"

/* What kymo was started with. */
static struct {
    sigset_t mask;
    sighandler_t on_child;
    struct rlimit files;
    char oom_setting[16]; /* empty while unchanged */
} inherited;

static bool interrupted;

void kymo_launch_raise_descriptor_limit(void)
{
    getrlimit(RLIMIT_NOFILE, &inherited.files);
    setrlimit(RLIMIT_NOFILE,
              &(struct rlimit){ inherited.files.rlim_max, inherited.files.rlim_max });
}

struct kymo_error *kymo_launch_prepare(int *signal_fd)
{
    kymo_launch_raise_descriptor_limit();
    inherited.on_child = signal(SIGCHLD, SIG_DFL); /* ignoring it would discard the status */

    sigset_t signals;
    sigemptyset(&signals);
    static const int handled[] = { SIGINT, SIGQUIT, SIGTERM, SIGCHLD, SIGUSR1, SIGUSR2 };
    for (size_t i = 0; i < KYMO_COUNT(handled); i++)
        sigaddset(&signals, handled[i]);
    struct sigaction on_hangup;
    if (sigaction(SIGHUP, NULL, &on_hangup) == 0 && on_hangup.sa_handler != SIG_IGN) /* nohup */
        sigaddset(&signals, SIGHUP);
    *signal_fd = signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
    if (*signal_fd < 0)
        return kymo_error_from_errno(errno, "cannot receive signals");

    /* Blocked, these two become errors of the write that caused them. */
    sigaddset(&signals, SIGPIPE);
    sigaddset(&signals, SIGXFSZ);
    sigprocmask(SIG_BLOCK, &signals, &inherited.mask);
    return NULL;
}

enum kymo_signal kymo_launch_next_signal(const struct kymo_launch *launch, int signal_fd)
{
    struct signalfd_siginfo signal;
    if (read(signal_fd, &signal, sizeof(signal)) != sizeof(signal))
        return KYMO_SIGNAL_NONE;
    int number = (int)signal.ssi_signo;
    if (number == SIGCHLD)
        return KYMO_SIGNAL_CHILD;
    if (number == SIGUSR1 || number == SIGUSR2)
        return number == SIGUSR1 ? KYMO_SIGNAL_RESUME : KYMO_SIGNAL_PAUSE;

    interrupted |= number == SIGINT;
    /* The terminal signals the whole process group, so the command has had those already. */
    bool from_terminal = signal.ssi_code == SI_KERNEL && number != SIGHUP;
    if (launch->pid && !from_terminal)
        kill(launch->pid, number);
    return KYMO_SIGNAL_STOP;
}

struct kymo_error *kymo_launch_follow(pid_t pid, int *fd)
{
    *fd = (int)syscall(SYS_pidfd_open, pid, 0);
    return *fd < 0 ? kymo_error_from_errno(errno, "cannot follow process %d", pid) : NULL;
}

void kymo_launch_shield_from_oom(void)
{
    KYMO_AUTO_BUFFER struct kymo_buffer before = { 0 };
    struct kymo_error *err = kymo_file_read(AT_FDCWD, OOM_SETTING, 8, &before);
    /* Not -1000: if kymo itself were the cause, the kernel must still be able to end it. */
    if (!err)
        err = kymo_file_write(AT_FDCWD, OOM_SETTING, "-900");
    if (!err)
        snprintf(inherited.oom_setting, sizeof(inherited.oom_setting), "%s",
                 kymo_buffer_text(&before));
    kymo_error_destroy(err);
}

/* All that the child needs, gathered first: after a fork from threads it may not allocate. */
struct plan {
    char *const *argv;
    KYMO_ARRAY(char *) environment;
    struct kymo_buffer identity; /* holds HOME, USER and LOGNAME */
    const struct kymo_user *user;
    gid_t groups[1024];
    int group_count;
    bool without_input;
};

static void plan_deinit(struct plan *plan)
{
    free(plan->environment.items);
    kymo_buffer_deinit(&plan->identity);
}

static bool plan_set(struct plan *plan, char *setting)
{
    size_t name_length = strcspn(setting, "=") + 1;
    KYMO_ARRAY_FOREACH(existing, &plan->environment) {
        if (strncmp(*existing, setting, name_length) == 0) {
            *existing = setting;
            return true;
        }
    }
    return KYMO_ARRAY_PUSH(&plan->environment, setting);
}

static bool plan_user(struct plan *plan)
{
    const struct kymo_user *user = plan->user;
    if (!user->name)
        return true;
    plan->group_count = KYMO_COUNT(plan->groups);
    getgrouplist(user->name, user->gid, plan->groups, &plan->group_count);
    plan->group_count = KYMO_MIN(plan->group_count, (int)KYMO_COUNT(plan->groups));

    struct kymo_buffer *text = &plan->identity;
    kymo_buffer_printf(text, "HOME=%s%cUSER=%s%cLOGNAME=%s%c", user->home, 0, user->name, 0,
                       user->name, 0);
    for (size_t at = 0; at < text->size; at += strlen((char *)text->data + at) + 1)
        if (!plan_set(plan, (char *)text->data + at))
            return false;
    return !text->failed;
}

static bool plan_environment(struct plan *plan, char *const *settings, size_t count)
{
    for (char **setting = environ; *setting; setting++)
        if (!KYMO_ARRAY_PUSH(&plan->environment, *setting))
            return false;
    for (size_t i = 0; i < count; i++)
        if (!plan_set(plan, settings[i]))
            return false;
    return plan_user(plan) && KYMO_ARRAY_PUSH(&plan->environment, NULL);
}

static bool become_user(const struct plan *plan)
{
    const struct kymo_user *user = plan->user;
    return !user->differs || (setgroups((size_t)plan->group_count, plan->groups) == 0 &&
                              setgid(user->gid) == 0 && setuid(user->uid) == 0);
}

/* Over `gate` it reports an errno once it is ready, awaits a byte, and reports a failed exec. */
static _Noreturn void run_child(const struct plan *plan, int gate)
{
    if (*inherited.oom_setting) {
        KYMO_AUTO_CLOSE int fd = open(OOM_SETTING, O_WRONLY | O_CLOEXEC);
        kymo_fd_write_all(fd, inherited.oom_setting, strlen(inherited.oom_setting));
    }
    if (plan->without_input) {
        close(STDIN_FILENO);
        open("/dev/null", O_RDONLY); /* takes the lowest number */
    }
    setrlimit(RLIMIT_NOFILE, &inherited.files);
    signal(SIGCHLD, inherited.on_child);

    int errnum = become_user(plan) ? 0 : errno;
    char go;
    if (kymo_fd_write_all(gate, &errnum, sizeof(errnum)) && !errnum &&
        TEMP_FAILURE_RETRY(read(gate, &go, 1)) == 1) {
        sigprocmask(SIG_SETMASK, &inherited.mask, NULL);
        execvpe(plan->argv[0], plan->argv, plan->environment.items);
        errnum = errno;
        kymo_fd_write_all(gate, &errnum, sizeof(errnum));
    }
    _exit(EXIT_FAILURE);
}

/* 0 also when the gate closed, which an exec does. */
static int read_errno(int gate)
{
    int errnum;
    return TEMP_FAILURE_RETRY(read(gate, &errnum, sizeof(errnum))) == sizeof(errnum) ? errnum : 0;
}

static struct kymo_error *fork_child(struct kymo_launch *launch, const struct plan *plan)
{
    char *const *argv = plan->argv;
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return kymo_error_from_errno(errno, "cannot start %s", argv[0]);
    KYMO_AUTO_CLOSE int gate = ends[0];
    pid_t pid = fork();
    if (pid == 0) {
        close(gate);
        run_child(plan, ends[1]);
    }
    kymo_close_fd(&ends[1]);
    if (pid < 0)
        return kymo_error_from_errno(errno, "cannot start %s", argv[0]);

    *launch = (struct kymo_launch){ .pid = pid, .gate = kymo_take_fd(&gate), .program = argv[0] };
    int errnum = read_errno(launch->gate);
    if (!errnum)
        return NULL;
    kymo_launch_cancel(launch);
    return kymo_error_from_errno(errnum, "cannot become user %u to run %s", plan->user->uid,
                                 argv[0]);
}

struct kymo_error *kymo_launch_fork(struct kymo_launch *launch, char *const *argv,
                                    char *const *environment, size_t environment_count,
                                    const struct kymo_user *user)
{
    KYMO_AUTO(plan_deinit) struct plan plan = { .argv = argv, .user = user };
    return plan_environment(&plan, environment, environment_count) ? fork_child(launch, &plan)
                                                                   : kymo_error_no_memory();
}

struct kymo_error *kymo_launch_aside(struct kymo_launch *launch, char *const *argv,
                                     const struct kymo_user *user)
{
    KYMO_AUTO(plan_deinit) struct plan plan = { .argv = argv, .user = user, .without_input = true };
    struct kymo_error *err =
        plan_environment(&plan, NULL, 0) ? fork_child(launch, &plan) : kymo_error_no_memory();
    int status;
    return err ? err : kymo_launch_release(launch, &status);
}

struct kymo_error *kymo_launch_release(struct kymo_launch *launch, int *status)
{
    send(launch->gate, "", 1, MSG_NOSIGNAL);
    int errnum = read_errno(launch->gate);
    kymo_close_fd(&launch->gate);
    if (!errnum)
        return NULL;
    kymo_launch_reap(launch, true);
    *status = errnum == ENOENT ? 127 : 126;
    return kymo_error_from_errno(errnum, "cannot run %s", launch->program);
}

void kymo_launch_cancel(struct kymo_launch *launch)
{
    if (launch->pid && launch->gate >= 0) {
        kill(launch->pid, SIGKILL);
        kymo_close_fd(&launch->gate);
        kymo_launch_reap(launch, true);
    }
}

bool kymo_launch_reap(struct kymo_launch *launch, bool block)
{
    if (launch->pid &&
        TEMP_FAILURE_RETRY(waitpid(launch->pid, &launch->wait_status, block ? 0 : WNOHANG)) != 0)
        launch->pid = 0;
    return !launch->pid;
}

void kymo_launch_time_out(struct kymo_launch *launch)
{
    launch->timed_out = !kymo_launch_reap(launch, false);
    if (launch->timed_out)
        kill(launch->pid, SIGTERM);
}

int kymo_launch_status(const struct kymo_launch *launch)
{
    int raw = launch->wait_status;
    int status = WIFSIGNALED(raw) ? 128 + WTERMSIG(raw) : WEXITSTATUS(raw);
    return launch->timed_out && status == 128 + SIGTERM ? 0 : status;
}

void kymo_launch_share_interrupt(int status)
{
    if (interrupted && status == 128 + SIGINT) {
        raise(SIGINT);
        sigset_t signals;
        sigemptyset(&signals);
        sigaddset(&signals, SIGINT);
        sigprocmask(SIG_UNBLOCK, &signals, NULL);
    }
}
