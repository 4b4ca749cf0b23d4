#include "backlog.h"

#include <millrace/device.h>

#include <stdlib.h>

#define PAGE_BYTES (256U << 10)

/* Messages fill it from the front, and their ends, as offsets in the page, from the back. */
struct mr_backlog_page {
    struct mr_backlog_page *next;
    struct mr_backlog_mark start;
    size_t size, count, capacity_words;
    uint32_t words[];
};

static uint32_t *end_of(struct mr_backlog_page *page, size_t message)
{
    return &page->words[page->capacity_words - 1 - message];
}

static size_t words_for(size_t bytes, size_t messages)
{
    return (bytes + sizeof(uint32_t) - 1) / sizeof(uint32_t) + messages;
}

static bool has_space(const struct mr_backlog_page *page, size_t size)
{
    return page && words_for(page->size + size, page->count + 1) <= page->capacity_words;
}

static bool add_page(struct mr_backlog *backlog, size_t size)
{
    size_t words = mr_max(words_for(size, 1), words_for(PAGE_BYTES, 0));
    struct mr_backlog_page *page = backlog->spare;
    if (page && page->capacity_words == words)
        backlog->spare = NULL;
    else if (!(page = malloc(sizeof *page + words * sizeof *page->words)))
        return false;
    *page = (struct mr_backlog_page){.start = backlog->end, .capacity_words = words};
    *(backlog->newest ? &backlog->newest->next : &backlog->oldest) = page;
    backlog->newest = page;
    return true;
}

uint8_t *mr_backlog_add(struct mr_backlog *backlog, size_t size)
{
    if (!has_space(backlog->newest, size) && !add_page(backlog, size))
        return NULL;
    struct mr_backlog_page *page = backlog->newest;
    uint8_t *place = (uint8_t *)page->words + page->size;
    page->size += size;
    *end_of(page, page->count++) = (uint32_t)page->size;
    backlog->end.offset += size;
    backlog->end.messages++;
    return place;
}

static struct mr_backlog_page *page_at(const struct mr_backlog *backlog, uint64_t offset)
{
    struct mr_backlog_page *page =
        offset >= backlog->newest->start.offset ? backlog->newest : backlog->oldest;
    while (offset >= page->start.offset + page->size)
        page = page->next;
    return page;
}

struct iovec mr_backlog_bytes(const struct mr_backlog *backlog, uint64_t offset)
{
    struct mr_backlog_page *page = page_at(backlog, offset);
    size_t at = offset - page->start.offset;
    return (struct iovec){(uint8_t *)page->words + at, page->size - at};
}

struct mr_backlog_mark mr_backlog_mark(const struct mr_backlog *backlog, uint64_t offset)
{
    if (offset == backlog->end.offset)
        return backlog->end;
    struct mr_backlog_page *page = page_at(backlog, offset);
    size_t low = 0, high = page->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (page->start.offset + *end_of(page, middle) <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return (struct mr_backlog_mark){page->start.offset + (low ? *end_of(page, low - 1) : 0),
                                    page->start.messages + low};
}

struct mr_backlog_mark mr_backlog_next_mark(const struct mr_backlog *backlog, uint64_t offset)
{
    struct mr_backlog_mark mark = mr_backlog_mark(backlog, offset);
    if (mark.offset == offset)
        return mark;
    struct mr_backlog_page *page = page_at(backlog, offset);
    uint32_t end = *end_of(page, mark.messages - page->start.messages);
    return (struct mr_backlog_mark){page->start.offset + end, mark.messages + 1};
}

void mr_backlog_trim(struct mr_backlog *backlog, uint64_t offset)
{
    for (struct mr_backlog_page *page;
         (page = backlog->oldest) && page->start.offset + page->size <= offset;) {
        backlog->oldest = page->next;
        if (!page->next)
            backlog->newest = NULL;
        if (!backlog->spare && page->capacity_words == words_for(PAGE_BYTES, 0))
            backlog->spare = page;
        else
            free(page);
    }
}

void mr_backlog_free(struct mr_backlog *backlog)
{
    mr_backlog_trim(backlog, backlog->end.offset);
    free(backlog->spare);
}
