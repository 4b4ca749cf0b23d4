/* Memory in which stores to different words arrive in any order, unless a fence parts them.
 *
 * A posted store is on its way until the memory process lets it arrive, and only its own thread
 * sees it before that. The including file defines WORDS, which is 12 at most. */

promise(no_race); /* two threads never have stores to one word on their way at once */

#define THREADS 5

byte mem[WORDS];
byte posted[WORDS], poster[WORDS];
byte posted_count[THREADS];

#define load(word) (poster[word] == _pid -> posted[word] : mem[word])

inline post(word, value)
{
    d_step {
        require(no_race, !poster[word] || poster[word] == _pid);
        posted_count[_pid] = posted_count[_pid] + !poster[word];
        posted[word] = value;
        poster[word] = _pid
    }
}

/* These are conditions: a thread waits at one until its stores have arrived. A release is a fence
 * and then a store. */
#define fence (posted_count[_pid] == 0)
#define fence_unless(bug) (fence || is(bug))

#define arrive(n) \
    d_step { \
        n < WORDS && poster[n % WORDS]; \
        posted_count[poster[n % WORDS]]--; \
        mem[n % WORDS] = posted[n % WORDS]; \
        posted[n % WORDS] = 0; \
        poster[n % WORDS] = 0 \
    }

proctype memory()
{
end:
    do
    :: arrive(0) :: arrive(1) :: arrive(2) :: arrive(3) :: arrive(4) :: arrive(5)
    :: arrive(6) :: arrive(7) :: arrive(8) :: arrive(9) :: arrive(10) :: arrive(11)
    od
}
