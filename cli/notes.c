#include "notes.h"

#include "cli.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define QUEUE_BYTES (256U << 10)
#define PATIENCE_S 2 /* at the end, for each note */
#define ERASE "\r\033[K"

/* Texts, each with its NUL. One that starts with ERASE is erased by the next. */
struct page {
    size_t size;
    unsigned left_out; /* after those */
    char texts[QUEUE_BYTES];
};

static struct {
    pthread_mutex_t mutex;
    struct page pages[2], *filling; /* the other page is the thread's; NULL outside a run */
    const char *_Atomic announcement;
    atomic_bool is_ending;
    atomic_uint written;
    sem_t news, end;
    pthread_t thread;
} notes = {.mutex = PTHREAD_MUTEX_INITIALIZER};

static void append(struct page *page, const char *text)
{
    size_t size = strlen(text) + 1;
    if (size > sizeof page->texts - page->size) {
        page->left_out++;
        return;
    }
    memcpy(page->texts + page->size, text, size);
    page->size += size;
}

/* Needs the mutex. */
static void append_announcement(void)
{
    const char *announcement = atomic_exchange(&notes.announcement, NULL);
    if (announcement)
        append(notes.filling, announcement);
}

static void write_text(const char *text)
{
    static bool must_erase;
    bool is_passing = strncmp(text, ERASE, strlen(ERASE)) == 0;
    /* Not through the stream, whose lock would hold up any thread that flushes it. */
    dprintf(STDERR_FILENO, "%s%s", must_erase && !is_passing ? ERASE : "", text);
    must_erase = is_passing;
    notes.written++;
}

static void write_page(struct page *page)
{
    for (const char *text = page->texts; text < page->texts + page->size; text += strlen(text) + 1)
        write_text(text);
    if (page->left_out) {
        char text[96];
        snprintf(text, sizeof text, "millrace: left out %u notes while standard error was full\n",
                 page->left_out);
        write_text(text);
    }
    page->size = page->left_out = 0;
}

static void *write_until_the_end(void *unused)
{
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL); /* it outlives the pipeline, which the handlers use */
    for (bool is_last = false; !is_last;) {
        sem_wait(&notes.news);
        is_last = notes.is_ending;
        pthread_mutex_lock(&notes.mutex);
        append_announcement();
        struct page *page = notes.filling;
        notes.filling = &notes.pages[page == notes.pages];
        pthread_mutex_unlock(&notes.mutex);
        write_page(page);
    }
    sem_post(&notes.end);
    return unused;
}

void notes_put(const char *text)
{
    pthread_mutex_lock(&notes.mutex);
    if (notes.filling) {
        append_announcement();
        append(notes.filling, text);
        sem_post(&notes.news);
    } else {
        write_text(text);
    }
    pthread_mutex_unlock(&notes.mutex);
}

void notes_show(const char *line)
{
    char text[512];
    snprintf(text, sizeof text, ERASE "%s", line);
    notes_put(text);
}

void notes_announce(const char *text)
{
    notes.announcement = text;
    sem_post(&notes.news);
}

bool notes_begin(void)
{
    sem_init(&notes.news, 0, 0);
    sem_init(&notes.end, 0, 0);
    notes.filling = notes.pages;
    int error = pthread_create(&notes.thread, NULL, write_until_the_end, NULL);
    if (!error)
        return true;
    notes.filling = NULL;
    say("cannot start a thread: %s", strerror(error));
    return false;
}

bool notes_end(void)
{
    notes.is_ending = true;
    sem_post(&notes.news);
    for (;;) {
        unsigned written = notes.written;
        struct timespec deadline;
        clock_gettime(CLOCK_MONOTONIC, &deadline);
        deadline.tv_sec += PATIENCE_S;
        if (sem_clockwait(&notes.end, CLOCK_MONOTONIC, &deadline) == 0)
            break;
        if (notes.written == written && errno != EINTR)
            return false;
    }
    pthread_join(notes.thread, NULL);
    notes.filling = NULL;
    return true;
}
