! Two ranks each receive from the other.
program hangs
  use iso_c_binding
  use mpi
  implicit none
  interface
    subroutine reach(point, rank) bind(c)
      import
      character(kind=c_char) :: point(*)
      integer(c_int), value :: rank
    end subroutine
  end interface
  integer :: rank, word, error

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call reach("start" // c_null_char, rank)
  call MPI_Recv(word, 1, MPI_INTEGER, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error) ! @receive
  call MPI_Finalize(error)
end program
