! Two threads count in neighbouring elements of an allocatable array.
program sharing
    use iso_c_binding, only: c_char, c_double, c_int, c_null_char
    use omp_lib, only: omp_get_thread_num
    implicit none
    interface
        subroutine gate(name, rank) bind(c)
            import :: c_char, c_int
            character(kind=c_char) :: name(*)
            integer(c_int), value :: rank
        end subroutine
        real(c_double) function now() bind(c)
            import :: c_double
        end function
    end interface
    integer(8), allocatable :: counts(:)
    real(c_double) :: end_s
    integer :: own, step

    call gate("start" // c_null_char, 0)
    allocate (counts(0:1)) ! @allocate
    counts = 0
    end_s = now() + 1
    !$omp parallel num_threads(2) private(own, step)
    own = omp_get_thread_num()
    do while (now() < end_s)
        do step = 1, 20000
            !$omp atomic
            counts(own) = counts(own) + 1
        end do
    end do
    !$omp end parallel
    if (sum(counts) == 0) stop 1
    deallocate (counts)
end program
