/*
 * A model, for spin, of how two of libkymo's writers and the recorder share pages and chunks.
 *
 * Each inline is the C function of its name, in src/shm/pages.c, src/sdk/writer.c or
 * src/sources/spans, and each access to shared memory is a step of its own. It checks that
 * no chunk has two owners, that each finished record is read once and in order, and that the
 * recorder never takes an honest program for a damaged one.
 *
 * A writer that dies is one that takes no further step, so the search covers death at every step:
 * between any two drains, the recorder may make a last one, during which neither writer moves.
 *
 * What is simplified:
 *   - Steps are sequentially consistent. The memory orders are TSan's to check.
 *   - A split page has 2 chunks of 1 record, not 14. A whole page holds 2 records, and the second
 *     lies where a split page has a header.
 *   - A search starts at any page and may give up, which covers every value of its hints.
 *   - Retries have no bound, since so few moves cannot use up 64.
 *   - There is one recorder, and no counts of dropped spans.
 *
 * Define PAGES and, for each writer, RECORDS_0 and RECORDS_1. Define PLAIN as one of the moves
 * below to have it compare and then store in two steps.
 */
#define BEGIN_WRITE 1
#define END_WRITE 2
#define BEGIN_READ 3
#define END_READ 4
#define DISCARD 5
#define PAGE_END_READ 6
#define MARK_TOUCHED 7
#define TAKE_TOUCHED 8
#ifndef PLAIN
#define PLAIN 0
#endif

#define FREE 0
#define BEING_WRITTEN 1
#define BEING_READ 2
#define COMPLETE 3

/* A layout is its number of chunks. */
#define WHOLE 1
#define SPLIT 2
#define CHUNKS(word) ((word) >> 4)
#define STATE(word, index) ((word) >> 2 * (index) & 3)
#define WITH_STATE(word, index, state) ((word) & ~(3 << 2 * (index)) | (state) << 2 * (index))
#define DISCARDING (WHOLE << 4 | BEING_READ)

/* The cells of a chunk. Each page has room for two small ones, which are called its halves. */
#define RECORDING 0
#define WRITER 1
#define SEQUENCE 2
#define IS_LAST 3
#define COMMITTED 4
#define RECORDS 5
#define CELLS 6
#define HALF(chunk) (2 * chunk.page + chunk.index)
#define CELL(chunk, cell) memory[CELLS * HALF(chunk) + (cell)]
#define CAPACITY(chunk) (chunk.layout == WHOLE -> 2 : 1)

#define ID 1
#define RECORD(writer, number) (16 * ((writer) + 1) + (number))

typedef Chunk { byte page, index, layout } /* none if the layout is 0 */

byte words[PAGES], memory[2 * PAGES * CELLS], pages_touched;
Chunk swept; /* the page that the recorder has handed to the sweeper */

/* What only the checks see. Writers are owners 1 and 2. */
#define NOBODY 0
#define WAITING 3
#define RECORDER 4
#define SWEEPER 5
byte owners[2 * PAGES], finished[2], delivered[2];

/* The properties. Each is always true, and only puts its name into a failed assertion. */
hidden byte one_owner = 1, legal_move = 1, no_damage = 1, read_once_in_order = 1, none_lost = 1;
#define check(property, condition) assert(property && (condition))

inline hand_over(chunk, from, to)
{
    check(one_owner, owners[HALF(chunk)] == from &&
                          (chunk.layout == SPLIT || owners[HALF(chunk) + 1] == from));
    owners[HALF(chunk)] = to;
    owners[HALF(chunk) + (chunk.layout == WHOLE)] = to
}

#define store(chunk, cell, value) \
    atomic { check(one_owner, owners[HALF(chunk)] == me); CELL(chunk, cell) = value }

inline clear(chunk)
{
    chunk.page = 0; chunk.index = 0; chunk.layout = 0
}

/* From `before` to `after`. If it sets `moved`, the chunk changes hands in the same step. */
inline swap(move, chunk, giver, taker)
{
    if
    :: PLAIN != move ->
        atomic {
            moved = words[chunk.page] == before;
            if
            :: moved -> words[chunk.page] = after; hand_over(chunk, giver, taker)
            :: else
            fi;
            before = 0; after = 0
        }
    :: PLAIN == move ->
        moved = words[chunk.page] == before;
        if
        :: moved -> atomic { words[chunk.page] = after; hand_over(chunk, giver, taker) }
        :: else
        fi
    fi
}

/* src/shm/pages.c */

#define PARTITIONED(chunk) (before -> before : chunk.layout << 4)

inline kymo_chunk_begin_write(chunk)
{
    do
    :: atomic {
            before = words[chunk.page];
            chunk.index = STATE(before, 0) != FREE;
            after = WITH_STATE(PARTITIONED(chunk), chunk.index, BEING_WRITTEN)
        }
        if
        :: CHUNKS(after) != chunk.layout || chunk.index == chunk.layout ||
           STATE(before, chunk.index) != FREE ->
            atomic { moved = false; before = 0; after = 0 }
            break
        :: else
        fi;
        swap(BEGIN_WRITE, chunk, NOBODY, me);
        if
        :: moved -> break
        :: else
        fi
    od
}

/* Among honest parties no move is illegal: it would lose a chunk, or end the program's spans. */
inline move_chunk(move, chunk, from_state, to_state, from, to)
{
    do
    :: atomic {
            before = words[chunk.page];
            check(legal_move,
                  CHUNKS(before) == chunk.layout && STATE(before, chunk.index) == from_state);
            after = WITH_STATE(before, chunk.index, to_state);
            after = (after & 15 -> after : 0)
        }
        if
        :: to_state == FREE ->
            store(chunk, RECORDING, 0);
            store(chunk, WRITER, 0);
            store(chunk, SEQUENCE, 0)
        :: else
        fi;
        swap(move, chunk, from, to);
        if
        :: moved -> break
        :: else
        fi
    od
}

inline kymo_page_begin_discard(chunk)
{
    after = DISCARDING;
    swap(DISCARD, chunk, NOBODY, SWEEPER)
}

inline kymo_page_end_discard(chunk)
{
    atomic { /* the hole */
        for (cell : CELLS .. 2 * CELLS - 1) { CELL(chunk, cell) = 0 }
        cell = 0
    }
    /* kymo_page_end_read() */
    atomic { before = words[chunk.page]; check(legal_move, before == DISCARDING) }
    store(chunk, RECORDING, 0);
    swap(PAGE_END_READ, chunk, me, NOBODY);
    check(legal_move, moved)
}

/* src/sdk/writer.c */

inline find_chunk(chunk)
{
    select (page : 0 .. PAGES - 1);
    atomic { chunk.page = page; page = 0 }
    kymo_chunk_begin_write(chunk)
}

inline mark_touched(chunk)
{
    do
    :: before = pages_touched;
        if
        :: PLAIN != MARK_TOUCHED ->
            atomic {
                moved = pages_touched == before;
                if
                :: moved && before <= chunk.page -> pages_touched = chunk.page + 1
                :: else
                fi;
                before = 0
            }
        :: PLAIN == MARK_TOUCHED ->
            moved = pages_touched == before;
            if
            :: moved -> pages_touched = (before > chunk.page -> before : chunk.page + 1)
            :: else
            fi
        fi;
        if
        :: moved -> break
        :: else
        fi
    od
}

inline release_chunk(is_last)
{
    if
    :: held.layout ->
        store(held, IS_LAST, is_last);
        move_chunk(END_WRITE, held, BEING_WRITTEN, COMPLETE, me, WAITING)
    :: else
    fi
}

inline next_chunk()
{
    if
    :: found.layout = WHOLE
    :: found.layout = SPLIT
    fi;
    find_chunk(found);
    if
    :: moved ->
        store(found, WRITER, me - 1);
        store(found, SEQUENCE, sequence);
        store(found, COMMITTED, 0);
        store(found, RECORDING, ID);
        mark_touched(found);
        release_chunk(false);
        atomic {
            held.page = found.page; held.index = found.index; held.layout = found.layout;
            clear(found); sequence++; used = 0; moved = false
        }
    :: else -> atomic { clear(found) }
    fi
}

active [2] proctype thread()
{
    byte me = _pid + 1, sequence, used, written, before, after, page;
    bool moved;
    Chunk held, found;
    do
    :: written == (me == 1 -> RECORDS_0 : RECORDS_1) -> break
    :: else ->
        /* kymo_slot_open() and kymo_slot_commit(), or kymo_put_(). A drop is one more try. */
        if
        :: !held.layout || used == CAPACITY(held) -> next_chunk()
        :: else ->
            store(held, RECORDS + used, RECORD(me - 1, written));
            atomic { used++; written++; CELL(held, COMMITTED) = used; finished[me - 1]++ }
        fi
    od;
    /* retire() */
    release_chunk(true)
}

/* src/sources/spans/drain.c */

typedef Piece { Chunk place; byte writer, sequence, from, to; bool is_complete, is_last, is_kept }

#define PIECE pieces[i]
#define IS_COMPLETE(chunk) (STATE(words[chunk.page], chunk.index) == COMPLETE)

inline free_chunk(chunk)
{
    move_chunk(BEGIN_READ, chunk, COMPLETE, BEING_READ, WAITING, me);
    if
    :: chunk.layout == WHOLE -> /* clear_page() */
        store(chunk, CELLS + RECORDING, 0);
        store(chunk, CELLS + WRITER, 0);
        store(chunk, CELLS + SEQUENCE, 0)
    :: else
    fi;
    move_chunk(END_READ, chunk, BEING_READ, FREE, me, NOBODY)
}

inline forget(piece)
{
    clear(piece.place);
    piece.writer = 0; piece.sequence = 0; piece.from = 0; piece.to = 0;
    piece.is_complete = false; piece.is_last = false; piece.is_kept = false
}

/* A piece's place in the array is the half where its chunk starts. */
inline list_chunks()
{
    if
    :: PLAIN != TAKE_TOUCHED -> atomic { limit = pages_touched; pages_touched = 0 }
    :: PLAIN == TAKE_TOUCHED -> limit = pages_touched; pages_touched = 0
    fi;
    atomic { limit = (limit > pages_in_use -> limit : pages_in_use); pages_in_use = 0 }
    for (page : 0 .. limit - 1) {
        atomic {
            before = words[page];
            pages_in_use = (before -> page + 1 : pages_in_use);
            for (i : 2 * page .. 2 * page + CHUNKS(before) - 1) {
                if
                :: STATE(before, i % 2) != FREE && STATE(before, i % 2) != BEING_READ ->
                    PIECE.place.page = page; PIECE.place.index = i % 2;
                    PIECE.place.layout = CHUNKS(before)
                :: else
                fi
            }
            i = 0; before = 0
        }
    }
    atomic { page = 0; limit = 0 }
}

inline identify()
{
    for (i : 0 .. 2 * PAGES - 1) {
        if
        :: PIECE.place.layout ->
            was_complete = IS_COMPLETE(PIECE.place);
            recording = CELL(PIECE.place, RECORDING);
            if
            :: recording == ID ->
                PIECE.writer = CELL(PIECE.place, WRITER);
                PIECE.sequence = CELL(PIECE.place, SEQUENCE)
            :: else ->
                /* The recording is the program's only one, so a chunk of another is damage. */
                atomic { check(no_damage, !was_complete && !recording); forget(PIECE) }
            fi;
            atomic { was_complete = false; recording = 0 }
        :: else
        fi
    }
}

/* Stands for the sort: leaves `i` at the first piece, by writer and sequence, that is `wanted`. */
inline next_in_order(wanted)
{
    atomic {
        i = 2 * PAGES;
        for (other : 0 .. 2 * PAGES - 1) {
            if
            :: pieces[other].place.layout && pieces[other].is_kept == wanted &&
               (i == 2 * PAGES || 16 * pieces[other].writer + pieces[other].sequence <
                                      16 * PIECE.writer + PIECE.sequence) -> i = other
            :: else
            fi
        }
        other = 0
    }
}

inline measure()
{
    if
    :: PIECE.sequence != at_sequence[PIECE.writer] -> atomic { forget(PIECE) }
    :: else ->
        PIECE.is_complete = IS_COMPLETE(PIECE.place);
        atomic {
            PIECE.to = CELL(PIECE.place, COMMITTED);
            PIECE.from = at_words[PIECE.writer];
            check(no_damage, PIECE.to <= CAPACITY(PIECE.place) && PIECE.to >= PIECE.from)
        }
        atomic {
            PIECE.is_last = PIECE.is_complete && CELL(PIECE.place, IS_LAST);
            PIECE.is_kept = true;
            at_sequence[PIECE.writer] = (PIECE.is_last -> 0 : PIECE.sequence + PIECE.is_complete);
            at_words[PIECE.writer] = (PIECE.is_complete -> 0 : PIECE.to)
        }
    fi
}

inline copy_piece()
{
    do
    :: PIECE.from < PIECE.to ->
        atomic {
            check(read_once_in_order, CELL(PIECE.place, RECORDS + PIECE.from) ==
                                          RECORD(PIECE.writer, delivered[PIECE.writer]));
            delivered[PIECE.writer]++;
            PIECE.from++
        }
    :: else -> break
    od
}

/* The rest of kymo_producer_drain(), after list_chunks(). */
inline take_pieces()
{
    identify();
    do
    :: next_in_order(false);
        if
        :: i == 2 * PAGES -> break
        :: else -> measure()
        fi
    od;
    do
    :: next_in_order(true);
        if
        :: i == 2 * PAGES -> break
        :: else ->
            copy_piece();
            if
            :: PIECE.is_complete -> free_chunk(PIECE.place)
            :: else
            fi;
            atomic { forget(PIECE); moved = false }
        fi
    od;
    i = 0
}

active proctype recorder()
{
    byte me = RECORDER, pages_in_use, at_sequence[2], at_words[2];
    byte i, other, page, limit, before, after, recording, cell;
    bool moved, was_complete;
    Piece pieces[2 * PAGES];
    Chunk idle;
    do
    :: list_chunks();
        if
        :: take_pieces()
        :: atomic { for (i : 0 .. 2 * PAGES - 1) { forget(PIECE) } i = 0 } /* too little to copy */
        fi
    :: !swept.layout -> /* kymo_producer_sweep() */
        select (page : 0 .. PAGES - 1);
        atomic { idle.page = page; idle.layout = WHOLE; page = 0 }
        kymo_page_begin_discard(idle);
        atomic {
            swept.page = (moved -> idle.page : 0); swept.layout = (moved -> WHOLE : 0);
            clear(idle); moved = false
        }
    :: atomic {
            list_chunks();
            take_pieces();
            check(none_lost, delivered[0] == finished[0] && delivered[1] == finished[1])
        }
    od
}

active proctype sweeper()
{
    byte me = SWEEPER, before, after, cell;
    bool moved;
end:
    do
    :: swept.layout ->
        kymo_page_end_discard(swept);
        atomic { clear(swept); moved = false }
    od
}
